"""This process and its children: usable cores, exit, signal handling, and silencing libraries."""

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
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

_KILL_WAIT_SECONDS = 10

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
#: Importing Paddle installs handlers for these, and SIGTERM, to print a C++ stack.
CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS)
_SIGACTION_BYTES = 256  # More than any C library's struct. We never look inside.


def usable_cores() -> int:
    """Count the cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "1")
    return min(cores or 1, 1 << 20 if quota == "max" else math.ceil(int(quota) / int(period)))


def exit_process(exit_code: int) -> NoReturn:
    """Exit the process. The caller must have closed its files."""
    if "PADDLE_LOCAL_RANK" not in os.environ:
        sys.exit(exit_code)
    sys.stdout.flush()
    sys.stderr.flush()
    # Skip the libraries' teardown: a crash in it would make the launcher fail a finished job.
    os._exit(exit_code)


def exit_with_process(pid: int, clean_up: Callable[[], None] = lambda: None) -> None:
    """Exit when process `pid` ends, so that a `kill -9` leaves no orphan holding a lock."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            watched = psutil.Process(pid)
            while watched.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
        clean_up()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def kill_descendants(pid: int) -> None:
    """Kill all descendants of `pid`, and wait until they are gone and their locks are free."""
    descendants = []
    with suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(pid).children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _KILL_WAIT_SECONDS
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def host_memory_limit(local_ranks: int) -> int:
    """Return one rank's share of host memory in bytes, within the cgroup's limit and RLIMIT_AS."""
    container = Path("/sys/fs/cgroup/memory.max")
    words = container.read_text().split() if container.exists() else []
    shared = min([psutil.virtual_memory().total, *map(int, filter(str.isdecimal, words))])
    address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_limit == resource.RLIM_INFINITY:
        return shared // local_ranks
    return min(shared // local_ranks, address_limit)


def stop_signals() -> list[signal.Signals]:
    """List the stop signals to handle. SIGHUP is left out if it is ignored, as under `nohup`."""
    ignores_hangup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [n for n in STOP_SIGNALS if not (n == signal.SIGHUP and ignores_hangup)]


@contextmanager
def preserve_signal_handlers(numbers: Iterable[int]) -> Iterator[None]:
    """Restore these signals' handlers after the block, in case a library replaces them.

    Python's `signal` module neither sees a handler that C++ set, nor works outside the main thread.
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
def block_signals(numbers: Iterable[int]) -> Iterator[None]:
    """Block these signals in this thread. Threads and processes started meanwhile keep the mask."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


@contextmanager
def stop_signals_in_idle_thread() -> Iterator[None]:
    """Deliver stop signals to an idle thread, so that they interrupt no system call of this one.

    Python's handlers still run in the main thread, once it is back in Python.
    """
    done = threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    try:
        with block_signals(STOP_SIGNALS):
            yield
    finally:
        done.set()


class _MutedStderr:
    """A stderr that drops one thread's writes. Log handlers that keep it work again afterwards."""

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
    root, muted = logging.getLogger(), _MutedStderr()
    handlers, level = root.handlers[:], root.level
    try:
        with warnings.catch_warnings(), redirect_stderr(muted):
            yield
    finally:
        muted.thread = None
        root.handlers[:] = handlers
        root.setLevel(level)


@contextmanager
def mute_logger(name: str) -> Iterator[None]:
    """Drop this thread's records of one logger, for a caller that reports the same itself."""
    logger, thread = logging.getLogger(name), threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_another_thread)
