"""The files that a user's `parse` opens or imports while it runs. An index depends on them."""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from erniekit.data.images.loader import WatchedFile, rewatch_file
from erniekit.utils.user_code import is_installed

_NOT_DATA = ("/proc", "/sys", "/dev", str(Path(__file__).parents[2]))
_is_recording = ContextVar("is recording", default=False)
# These outlive a build, since `parse` may keep what it has read for the next one.
_opened: dict[str, WatchedFile] = {}
_unlisted: dict[str, WatchedFile] = {}


def begin_index() -> None:
    _unlisted.update(_opened)


@contextlib.contextmanager
def recorded_in(watched: list[WatchedFile]) -> Iterator[None]:
    """Append each file that has been opened, and that the current index does not list yet."""
    _install_hook()
    token = _is_recording.set(True)
    try:
        yield
    finally:
        _is_recording.reset(token)
    watched += _unlisted.values()
    _unlisted.clear()


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "sqlite3.connect") or not _is_recording.get():
        return
    is_written = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_written or isinstance(arguments[0], int):
        return
    token = _is_recording.set(False)  # Taking the file's digest opens it too.
    try:
        _record(os.fsdecode(arguments[0]))
    finally:
        _is_recording.reset(token)


def _record(name: str) -> None:
    if name.endswith(".pyc"):
        with contextlib.suppress(ValueError):
            name = importlib.util.source_from_cache(name)
    path = Path(name).absolute()
    if is_installed(path) or any(map(path.is_relative_to, _NOT_DATA)):
        return
    # A relative name stays so: from another working directory, it means another file.
    if (entry := rewatch_file(name, _opened.get(name))) != _opened.get(name):
        _opened[name] = _unlisted[name] = entry
