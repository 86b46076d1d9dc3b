"""Silencing a library for a moment, without silencing the program around it."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any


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
