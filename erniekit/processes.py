"""What helper processes need to know about this machine and their parent."""

import contextlib
import math
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil

_DYING_SECONDS = 10


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "1")
    return min(cores or 1, 1 << 20 if quota == "max" else math.ceil(int(quota) / int(period)))


def leave(exit_code: int) -> NoReturn:
    """End a process of ours, whose files are all closed by now."""
    if "PADDLE_LOCAL_RANK" not in os.environ:
        sys.exit(exit_code)
    sys.stdout.flush()
    sys.stderr.flush()
    # Skip the libraries' teardown: a crash in it would make the launcher fail a finished job.
    os._exit(exit_code)


def exit_with(pid: int, clean_up: Callable[[], None] = lambda: None) -> None:
    """End this process when that one ends, so that a `kill -9` leaves no orphan holding a lock."""

    def watch() -> None:
        try:
            watched = psutil.Process(pid)
            while watched.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
        except psutil.NoSuchProcess:
            pass
        clean_up()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def kill_descendants(pid: int) -> None:
    """Returns once they are gone, and with them their locks."""
    descendants = []
    with contextlib.suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(pid).children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _DYING_SECONDS
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def host_capacity(local_ranks: int) -> int:
    """One rank's share of the memory, within the container's limit and the process's own."""
    container = Path("/sys/fs/cgroup/memory.max")
    words = container.read_text().split() if container.exists() else []
    shared = min([psutil.virtual_memory().total, *map(int, filter(str.isdecimal, words))])
    own, _ = resource.getrlimit(resource.RLIMIT_AS)
    return min(shared // local_ranks, shared if own == resource.RLIM_INFINITY else own)
