"""A list whose items wait in a temporary file, so that a long job does not hold them in memory."""

import io
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from erniekit.utils.files import with_filename

Item = TypeVar("Item")


class DiskList(Generic[Item]):
    """An append-only list that keeps 8 bytes of each item in memory. Reading an item copies it."""

    def __init__(self, items: Iterable[Item] = (), *, by_reference: tuple[type, ...] = ()) -> None:
        """Objects of the types `by_reference`, anywhere within an item, stay in memory."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # A flush could fail again on a full disk.
        self._offsets = array("q", [0])
        self._by_reference = by_reference
        self._referenced: dict[int, Any] = {}
        for item in items:
            self.append(item)

    def append(self, item: Item) -> None:
        with with_filename(Path(tempfile.gettempdir())):
            _Pickler(self._file, self._by_reference, self._referenced).dump(item)
            self._file.flush()
        self._offsets.append(self._file.tell())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, number: int) -> Item:
        number = range(len(self))[number]
        start, end = self._offsets[number], self._offsets[number + 1]
        content = os.pread(self._file.fileno(), end - start, start)
        return _Unpickler(io.BytesIO(content), self._referenced).load()

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, types: tuple[type, ...], referenced: dict[int, Any]) -> None:
        super().__init__(file)
        self._types, self._referenced = types, referenced

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, self._types):
            return None
        self._referenced[id(value)] = value
        return id(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, referenced: dict[int, Any]) -> None:
        super().__init__(file)
        self._referenced = referenced

    def persistent_load(self, key: int) -> Any:
        return self._referenced[key]
