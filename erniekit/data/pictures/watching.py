"""The other files that an index depends on, such as images, and whether they have changed."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

import xxhash

from erniekit.data.pictures import downloads
from erniekit.data.pictures.picture import Unusable, read_file
from erniekit.files import settled_stamp


class Entry(NamedTuple):
    #: A path, or an address that could not be reached.
    name: str
    #: While this stays the same, the file need not be read.
    stamp: list[int] | None
    #: None where it could not be read.
    digest: str | None


def entry(path: Path, digest: bytes | None) -> Entry:
    return Entry(str(path), _stamp(str(path)), digest.hex() if digest else None)


def current_entry(name: str, earlier: Entry | None) -> Entry:
    """The file is read only if it may have changed since `earlier`."""
    if earlier and earlier.stamp and earlier.stamp == _stamp(name):
        return earlier
    return Entry(name, _stamp(name), _file_digest(Path(name)))


def changes(listed: Path, store: Path) -> str | None:
    """A digest of how the files differ from a list of entries, if they do."""
    changed, is_same = xxhash.xxh3_128(), True
    with listed.open(encoding="utf-8") as lines:
        for name, stamp, digest in map(json.loads, lines):
            if (stamp is None or stamp != _stamp(name)) and (now := _digest(name, store)) != digest:
                changed.update(json.dumps([name, now]).encode())
                is_same = False
    return None if is_same else changed.hexdigest()


def _stamp(name: str) -> list[int] | None:
    with contextlib.suppress(OSError, ValueError):
        return settled_stamp(Path(name))
    return None


def _digest(name: str, store: Path) -> str | None:
    with contextlib.suppress(Unusable):
        path = downloads.fetched(name, store) if downloads.is_address(name) else Path(name)
        return _file_digest(path)
    return None


def _file_digest(path: Path) -> str | None:
    with contextlib.suppress(Unusable):
        return xxhash.xxh3_128_hexdigest(read_file(path))
    return None
