"""Ranks, the build that happens once per node, and agreement between ranks."""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from erniekit.device import import_paddle
from erniekit.errors import ConfigError, ErnieKitError, Interrupted
from erniekit.utils.files import PARTIAL, atomic_folder, remove_partials, try_lock
from erniekit.utils.process import quietly, stops_received_aside

_POLL_SECONDS = 0.05
_FAREWELL_SECONDS = 5

Value = TypeVar("Value")


class _Keys:
    """Names in the store. Each job has its own, so that a failed one does not fail the next."""

    def __init__(self) -> None:
        self._job = 0
        self.exchanges = itertools.count()

    def of(self, name: str) -> str:
        return f"erniekit/{self._job}/{name}"

    def begin_anew(self) -> None:
        self._job, self.exchanges = self._job + 1, itertools.count()


_keys = _Keys()


def rank() -> int:
    return int(os.getenv("PADDLE_TRAINER_ID", "0"))


def world_size() -> int:
    return int(os.getenv("PADDLE_TRAINERS_NUM", "1"))


def local_rank() -> int:
    # ParallelEnv().local_rank is the global rank.
    return int(os.getenv("PADDLE_LOCAL_RANK", "0"))


def local_size() -> int:
    return int(os.getenv("PADDLE_LOCAL_SIZE", "1"))


def under_launcher() -> bool:
    return "PADDLE_LOCAL_RANK" in os.environ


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
                    remove_partials(target)
                    remove_abandoned_builds(target.parent)
                try:
                    with atomic_folder(target) as folder:
                        build(folder)
                except OSError:
                    if not target.exists():  # Otherwise a rival without a lock came first.
                        raise
    remove_partials(target)


def remove_abandoned_builds(cache: Path) -> None:
    """Delete the partial folders whose builders are gone."""
    for partial in cache.glob(f".*{PARTIAL}*"):
        name = partial.name[1:].partition(PARTIAL)[0]
        with try_lock(_lock_of(cache / name)) as held:
            if held:
                remove_partials(cache / name)


def _lock_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.lock")


def exchange(value: Any) -> list[Any]:
    """Give every rank each rank's JSON value. Waits without a time limit, unless a rank fails."""
    store = _store()
    if store is None:
        return [value]
    name = _keys.of(f"exchange {next(_keys.exchanges)}")
    store.set(f"{name}/{rank()}", own := json.dumps(value))
    arrived = store.add(name, 1)
    while arrived < world_size():
        raise_if_another_rank_failed()
        time.sleep(_POLL_SECONDS)
        arrived = store.add(name, 0)
    # Each request to the store can take 40 ms.
    texts = (
        own if other == rank() else store.get(f"{name}/{other}") for other in range(world_size())
    )
    return list(map(json.loads, texts))


def from_first_rank(find: Callable[[], Value]) -> Value:
    """What rank 0 finds, on every rank. Only it may read a folder that is local to its node."""
    return exchange(find() if rank() == 0 else None)[0]


def largest(number: int) -> int:
    """Over all ranks, by a collective on the device. Far quicker than `exchange`."""
    if world_size() == 1:
        return number
    paddle = import_paddle()
    numbers = paddle.to_tensor([number], "int32")
    paddle.distributed.all_reduce(numbers, paddle.distributed.ReduceOp.MAX)
    return int(numbers.item())


def raise_if_another_rank_failed() -> None:
    store = _store()
    if store is not None and store.add(_keys.of("failed"), 0):
        message, exit_code = json.loads(store.get(_keys.of("failure")))
        raise (ConfigError if exit_code == ConfigError.exit_code else ErnieKitError)(message)


@contextmanager
def joined() -> Iterator[None]:
    """Join the launcher's other ranks, and tell them why if this one fails."""
    if world_size() == 1:
        yield
        return
    # Paddle's store takes an interrupted system call for a failure, in any of its threads.
    with stops_received_aside():
        with quietly():  # It prints a table of Paddle's flags.
            import_paddle().distributed.init_parallel_env()
        store = _store()
        try:
            yield
        except Interrupted:  # The ranks agreed on it.
            raise
        except Exception as error:
            with suppress(Exception):  # The store is gone if rank 0 is.
                if not store.add(_keys.of("failed"), 0):
                    failure = [f"Rank {rank()}: {error}", getattr(error, "exit_code", 1)]
                    store.set(_keys.of("failure"), json.dumps(failure))
                    store.add(_keys.of("failed"), 1)
            raise
        finally:
            # The store lives in rank 0, and the launcher kills a node's ranks when one fails.
            # Stay a moment, so that the others can read their last message.
            left, deadline = _keys.of("left"), time.monotonic() + _FAREWELL_SECONDS
            _keys.begin_anew()
            with suppress(Exception):
                store.add(left, 1)
                while store.add(left, 0) < world_size() and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)


def _store() -> Any:
    """Paddle's key-value store between ranks, once they have joined."""
    paddle = sys.modules.get("paddle")
    if paddle is None or world_size() == 1 or not paddle.distributed.is_initialized():
        return None
    return paddle.base.core.create_or_get_global_tcp_store()
