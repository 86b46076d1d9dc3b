"""This process and its children: usable cores, exit, signal handling, and silencing libraries."""

import contextlib
import ctypes
import logging
import math
import os
import resource
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, NoReturn

import psutil

# WAS-MODULE-DOC What helper processes need to know about this machine and their parent.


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


# WAS-MODULE-DOC Keeping signals away from code that they would break, and handlers safe from
# libraries.


STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
#: Paddle's import takes these, and SIGTERM, to print a C++ stack.
CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS)
_SIGACTION_BYTES = 256  # More than any C library's struct. We never look inside.


def stop_signals() -> list[signal.Signals]:
    """Those to handle. Under `nohup`, a closed terminal is meant to change nothing."""
    ignores_hangup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [n for n in STOP_SIGNALS if not (n == signal.SIGHUP and ignores_hangup)]


@contextmanager
def handlers_kept(numbers: Iterable[int]) -> Iterator[None]:
    """Put these signals' handlers back afterwards.

    Python's own module neither sees a handler that C++ set, nor works outside the main thread.
    """
    sigaction = ctypes.CDLL(None).sigaction
    actions = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in numbers}
    for number, action in actions.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in actions.items():
            sigaction(number, action, None)


@contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    """In this thread, and for good in the threads and processes that it starts meanwhile."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


@contextmanager
def stops_received_aside() -> Iterator[None]:
    """Have an idle thread receive them, so that they interrupt no system call of this one.

    Python's handlers still run in the main thread, once it is back in Python.
    """
    over = threading.Event()
    threading.Thread(target=over.wait, daemon=True).start()
    try:
        with blocked(STOP_SIGNALS):
            yield
    finally:
        over.set()


# WAS-MODULE-DOC Silencing a library for a moment, without silencing the program around it.


class _Muted:
    """Drops one thread's writes. Log handlers that keep this stream work again afterwards."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()
        self._stream = sys.stderr

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self.thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def quietly() -> Iterator[None]:
    """Drop what this thread writes to stderr, and undo changes to warnings and the root logger."""
    root, muted = logging.getLogger(), _Muted()
    handlers, level = root.handlers[:], root.level
    try:
        with warnings.catch_warnings(), redirect_stderr(muted):
            yield
    finally:
        muted.thread = None
        root.handlers[:] = handlers
        root.setLevel(level)


@contextmanager
def unlogged(name: str) -> Iterator[None]:
    """Drop this thread's records of one logger, for a caller that reports the same itself."""
    logger, thread = logging.getLogger(name), threading.get_ident()

    def is_another_threads(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_another_threads)
    try:
        yield
    finally:
        logger.removeFilter(is_another_threads)
