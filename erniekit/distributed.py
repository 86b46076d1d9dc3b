"""Ranks, the build that happens once per node, and agreement between ranks."""

import io
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

from erniekit.device import import_paddle
from erniekit.errors import ConfigError, ErnieKitError
from erniekit.files import PARTIAL, atomic_folder, remove_partials, try_lock

_POLL_SECONDS = 0.05
_FAREWELL_SECONDS = 5
_exchanges = itertools.count()


def rank() -> int:
    return int(os.getenv("PADDLE_TRAINER_ID", "0"))


def world_size() -> int:
    return int(os.getenv("PADDLE_TRAINERS_NUM", "1"))


def local_rank() -> int:
    # ParallelEnv().local_rank is the global rank.
    return int(os.getenv("PADDLE_LOCAL_RANK", "0"))


def under_launcher() -> bool:
    return "PADDLE_TRAINER_ID" in os.environ


def build_once(target: Path, build: Callable[[Path], None]) -> None:
    """See to it that the folder `target` exists, whole, with `build` filling it if it doesn't.

    The rename gives correctness, and the lock only saves work. So there is one build per node on
    local disks and one in all on a shared disk, and nobody waits inside a collective.
    """
    while not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with try_lock(_lock_of(target)) as held:
            if held is False:
                raise_if_another_rank_failed()
                time.sleep(_POLL_SECONDS)
            elif not target.exists():
                if held:
                    remove_partials(target.parent, target.name)
                    remove_abandoned_builds(target.parent)
                try:
                    with atomic_folder(target) as folder:
                        build(folder)
                except OSError:
                    if not target.exists():  # Otherwise a rival without a lock came first.
                        raise
    remove_partials(target.parent, target.name)


def remove_abandoned_builds(cache: Path) -> None:
    """Delete the partial folders whose builders are gone."""
    for partial in cache.glob(f".*{PARTIAL}*"):
        name = partial.name[1:].partition(PARTIAL)[0]
        with try_lock(_lock_of(cache / name)) as held:
            if held:
                remove_partials(cache, name)


def _lock_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.lock")


def exchange(value: Any) -> list[Any]:
    """Give every rank each rank's JSON value. Waits without a time limit, unless a rank fails."""
    store = _store()
    if store is None:
        return [value]
    name = f"erniekit/{next(_exchanges)}"
    store.set(f"{name}/{rank()}", json.dumps(value))
    arrived = store.add(name, 1)
    while arrived < world_size():
        raise_if_another_rank_failed()
        time.sleep(_POLL_SECONDS)
        arrived = store.add(name, 0)
    return [json.loads(store.get(f"{name}/{other}")) for other in range(world_size())]


def raise_if_another_rank_failed() -> None:
    store = _store()
    if store is not None and store.add("erniekit/failed", 0):
        message, exit_code = json.loads(store.get("erniekit/failure"))
        raise (ConfigError if exit_code == ConfigError.exit_code else ErnieKitError)(message)


@contextmanager
def joined() -> Iterator[None]:
    """Join the launcher's other ranks, and tell them why if this one fails."""
    if world_size() > 1:
        with redirect_stderr(io.StringIO()):  # It prints a table of Paddle's flags.
            import_paddle().distributed.init_parallel_env()
    store = _store()
    if store is None:
        yield
        return
    try:
        yield
    except Exception as error:
        with suppress(Exception):  # The store is gone if rank 0 is.
            if not store.add("erniekit/failed", 0):
                failure = [f"Rank {rank()}: {error}", getattr(error, "exit_code", 1)]
                store.set("erniekit/failure", json.dumps(failure))
                store.add("erniekit/failed", 1)
        raise
    finally:
        # The store lives in rank 0, and the launcher kills a node's ranks when one fails.
        # Stay a moment, so that the others can read their last message.
        with suppress(Exception):
            store.add("erniekit/left", 1)
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while store.add("erniekit/left", 0) < world_size() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)


def _store() -> Any:
    """Paddle's key-value store between ranks, once they have joined."""
    paddle = sys.modules.get("paddle")
    if paddle is None or world_size() == 1 or not paddle.distributed.is_initialized():
        return None
    return paddle.base.core.create_or_get_global_tcp_store()
