"""Keeping signals away from code that they would break, and handlers safe from libraries."""

import ctypes
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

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
