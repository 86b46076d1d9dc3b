"""File helpers: atomic writes, locks, digests and memory maps.

A write never leaves half a result under its final name, even after a kill or on a full disk.
"""

import ctypes
import fcntl
import glob
import json
import mmap
import os
import re
import shutil
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from erniekit.errors import ConfigError

PARTIAL = ".partial-"
SETTLED_SECONDS = 3
_WATCH_SECONDS = 0.2
#: The file that marks a folder as a run's output.
RUN_MARK = "erniekit-run.json"
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_void_p


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON ({error}). Restore the file.") from None


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    """Replace the file atomically."""
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds."""
    partial = partial_name(path)
    try:
        with with_filename(path):
            yield partial
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def with_filename(path: Path) -> Iterator[None]:
    """Add `path` to an OSError that has no file name, such as a failed write to an open file."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def mmap_file(path: Path) -> memoryview:
    """Memory-map a file read-only, so that the ranks of a node share its pages.

    Python's `mmap` keeps a descriptor open, and a thousand sources would run out of them.
    """
    with path.open("rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return memoryview(b"")
        length, start = ctypes.c_size_t(size), ctypes.c_long(0)
        address = _LIBC.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), start)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    pages = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(pages, _LIBC.munmap, ctypes.c_void_p(address), length).atexit = False
    return memoryview(pages).toreadonly()


def json_digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder, which is flushed and renamed to `target` if the block succeeds."""
    partial = partial_name(target)
    partial.mkdir(parents=True)
    try:
        with with_filename(target):
            yield partial
            for path in (*partial.iterdir(), partial):
                _flush(path)
            partial.rename(target)
        _flush(target.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Delete a folder, renaming it first, so that a kill leaves no half folder under its name."""
    doomed = partial_name(folder)
    try:
        folder.rename(doomed)
    except FileNotFoundError:
        return
    shutil.rmtree(doomed, ignore_errors=True)


def remove_partials(target: Path) -> None:
    """Delete what killed writers of this file or folder left behind."""
    for path in target.parent.glob(f".{glob.escape(target.name)}{PARTIAL}{'[0-9a-f]' * 12}"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def try_lock(path: Path) -> Iterator[bool | None]:
    """Yield True with the lock held, False if another process has it, None if locks don't work.

    The kernel frees the lock of a killed process. Lock libraries fall back to marker files where
    locks don't work, and those outlive a kill.
    """
    with path.open("a") as file:
        held: bool | None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have deleted the file between our open and our lock.
            held = os.path.samestat(os.fstat(file.fileno()), path.stat())
        except (BlockingIOError, FileNotFoundError):
            held = False
        except OSError:
            held = None
        try:
            yield held
        finally:
            if held is not False:
                with suppress(OSError):  # It must not hide why the block failed.
                    path.unlink()


def is_locked(path: Path) -> bool:
    """Whether a process holds this lock file. Asking holds a free lock for an instant."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextmanager
def watching_for(path: Path, callback: Callable[[], object]) -> Iterator[None]:
    """While the block runs, call `callback` once, from a thread, as soon as this file exists."""
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(_WATCH_SECONDS):
            if os.path.lexists(path):
                callback()
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def final_name(path: str) -> str:
    """Replace a temporary name in `path` with the name that it will get, for messages."""
    return re.sub(rf"\.([^/]*){re.escape(PARTIAL)}\w+", r"\1", path)


def describe_os_error(error: OSError) -> str:
    """Return the file, the cause and a remedy, for users."""
    where = f"{final_name(str(error.filename))}: " if error.filename else ""
    hint = "Check the path, its permissions and the free disk space."
    return f"{where}{error.strerror or error}. {hint}"


def partial_name(target: Path) -> Path:
    return target.with_name(f".{target.name}{PARTIAL}{uuid.uuid4().hex[:12]}")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_json_lines(path: Path) -> list[Any]:
    """Read a JSON Lines file, if it exists, skipping lines that a kill or a power cut damaged."""
    return list(iter_json_lines(path)) if path.exists() else []


def iter_json_lines(path: Path) -> Iterator[Any]:
    """Like `read_json_lines`, one line at a time."""
    with path.open("rb") as lines:
        for line in lines:
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            yield entry


def stat_fingerprint(path: Path) -> list[int] | None:
    """Return `stat` values that change with the file's content, or None if it was just written."""
    status = path.stat()
    # No write leaves the change time as it was, unless it falls into the same tick of the clock.
    if time.time() - status.st_ctime < SETTLED_SECONDS:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def cache_folder(setting: str | None) -> Path:
    """Return the `cache_dir` setting, else $ERNIEKIT_CACHE, else `erniekit` in the user's cache."""
    default = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache") / "erniekit"
    return Path(setting or os.getenv("ERNIEKIT_CACHE") or default).expanduser()
