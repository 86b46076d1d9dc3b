"""Where a source's records come from: files, rows in memory, or a data set of the hub."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import xxhash

from erniekit.data.files.containers import Reading, data_suffix, read_records
from erniekit.data.files.folders import files_at
from erniekit.data.files.hub_rows import PREFIX, load_rows
from erniekit.data.files.memory import memory_records
from erniekit.data.files.record import Record, Remark
from erniekit.data.files.sources import Source, is_named
from erniekit.errors import ConfigError
from erniekit.messages import some_of

#: Takes a file, and returns a digest of its content.
Digest = Callable[[Path], str]


class Origin(Protocol):
    #: What stands before the line in `file:line`.
    name: str
    #: Where its rows' relative paths start.
    folder: Path

    @property
    def size(self) -> int:
        """In bytes, roughly."""

    def identity(self, digest: Digest) -> Any:
        """JSON values that are equal where the records are."""

    def stamp(self) -> Any:
        """Changes if the content does."""

    def records(self, reading: Reading) -> Iterator[Record | Remark]: ...

    def bytes_read(self) -> int: ...


class Found(NamedTuple):
    name: str
    origins: list[Origin]
    #: On what is there and is not read.
    remarks: list[str]


def find(source: Source, name_for_rows: str, split: str) -> Found:
    """`split` chooses among those of a hub's data set."""
    if not is_named(source.path):
        return Found(name_for_rows, [Rows(name_for_rows, source.path)], [])
    name = os.fspath(source.path)
    if name.startswith(PREFIX) and not os.path.exists(name):
        name, rows = load_rows(name, split)
        return Found(name, [HubRows(name, rows)], [])
    path, sheet = _path_and_sheet(name)
    files, others = files_at(path)
    listed = some_of(str(file.relative_to(Path(path).expanduser())) for file in others)
    passed_over = (
        f"{name} also holds {listed}, "
        "which a folder does not count as data. To read such a file, name it as a source."
    )
    return Found(name, [File(file, sheet) for file in files], [passed_over] * bool(others))


def files_named(names: Iterable[str | None]) -> list[Path]:
    """The files that these paths, folders and globs mean now. A wrong name is passed over."""
    files = []
    for name in filter(None, names):
        with suppress(ConfigError, OSError):
            files += files_at(_path_and_sheet(name)[0])[0]
    return files


def _path_and_sheet(name: str) -> tuple[str, str | None]:
    if not os.path.exists(name) and (named := re.fullmatch(r"(?is)(.+?\.xls[xm])#(.+)", name)):
        return named[1], named[2]
    return name, None


class File:
    def __init__(self, path: Path, sheet: str | None) -> None:
        self._path, self._sheet, self.folder = path, sheet, path.parent
        self.name = f"{path}#{sheet}" if sheet else str(path)

    @property
    def size(self) -> int:
        return self._path.stat().st_size

    def identity(self, digest: Digest) -> Any:
        return [digest(self._path), data_suffix(self._path), self._sheet]

    def stamp(self) -> Any:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns

    def records(self, reading: Reading) -> Iterator[Record | Remark]:
        try:
            self._file = self._path.open("rb")
        except OSError as error:
            raise ConfigError(
                f"Cannot read {self._path}: {error.strerror}. Check its permissions."
            ) from None
        with self._file:
            yield from read_records(self._file, self._path, self._sheet, reading)

    def bytes_read(self) -> int:
        return self.size if self._file.closed else self._file.tell()


class Rows:
    def __init__(self, name: str, rows: Any) -> None:
        self.name, self._rows, self._done, self.folder = name, rows, 0, Path()

    @cached_property
    def _measured(self) -> tuple[str, int]:
        digest, size = xxhash.xxh3_128(), 0
        for record in memory_records(self._rows):
            digest.update(
                text := repr((type(record.value), record)).encode(errors="backslashreplace")
            )
            size += len(text)
        return digest.hexdigest(), size

    @property
    def size(self) -> int:
        return self._measured[1]

    def identity(self, digest: Digest) -> Any:
        return self._measured[0]

    def stamp(self) -> Any:
        return len(self._rows)

    def records(self, reading: Reading) -> Iterator[Record]:
        for record in memory_records(self._rows):
            self._done = record.line
            yield record

    def bytes_read(self) -> int:
        return self.size * self._done // max(1, len(self._rows))


class HubRows(Rows):
    """Known by its files in the library's cache, which is faster than going through its rows."""

    @property
    def size(self) -> int:
        return self._rows.data.nbytes

    def identity(self, digest: Digest) -> Any:
        files = [digest(Path(file["filename"])) for file in self._rows.cache_files]
        return [files, self.name.rpartition("#")[2]] if files else super().identity(digest)
