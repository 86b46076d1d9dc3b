"""The index: one source's samples as memory-mapped tables, and the format of its folder."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.files import mapped, read_json

INDEX_VERSION = 1
MANIFEST = "manifest.json"
REJECTS = "rejects.jsonl"

#: Each table is a file of packed rows. `first_*` and `*_count` give a run of another table.
TABLES: dict[str, np.dtype[Any]] = {
    "tokens": np.dtype("<u4"),
    "spans": np.dtype([("start", "<i4"), ("end", "<i4"), ("stop", "<i4")]),
    "branches": np.dtype(
        [
            ("first_token", "<i8"),
            ("first_span", "<i8"),
            ("length", "<i4"),
            ("span_count", "<i4"),
            ("shared", "<i4"),
            ("side", "<i4"),
        ]
    ),
    "pieces": np.dtype(
        [
            ("first_branch", "<i8"),
            ("first_token", "<i8"),
            ("branch_count", "<i4"),
            ("size", "<i4"),  # Positions that it takes in a pack of its own.
            ("unshared_size", "<i4"),  # The sum of its branches' lengths.
            ("prefix", "<i4"),  # Leading positions that other pieces may share.
            ("trained", "<i4"),
            ("trained_chosen", "<i4"),
        ]
    ),
    "samples": np.dtype(
        [
            ("first_piece", "<i8"),
            ("line", "<i8"),
            ("digest", "<u8"),
            ("prompt_digest", "<u8"),
            ("piece_count", "<i4"),
            ("file", "<i4"),
        ]
    ),
}


class Reject(NamedTuple):
    """A record that is not trained, or not whole."""

    file: str
    line: int
    #: `faulty`, `too_long`, `untrained`, `header` or `trimmed`.
    reason: str
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


@dataclass(frozen=True, eq=False)
class Index:
    folder: Path
    #: The names of the source's files, as they are now.
    files: list[str]
    manifest: dict[str, Any]
    tokens: NDArray[Any]
    spans: NDArray[Any]
    branches: NDArray[Any]
    pieces: NDArray[Any]
    samples: NDArray[Any]

    @classmethod
    def open(cls, folder: Path, files: list[str]) -> "Index":
        manifest = read_json(folder / MANIFEST)
        tables = {
            name: np.frombuffer(mapped(folder / f"{name}.bin"), dtype)
            for name, dtype in TABLES.items()
        }
        return cls(folder, files, manifest, **tables)

    def place(self, sample: int) -> str:
        """A sample's `file:line`."""
        row = self.samples[sample]
        return f"{self.files[row['file']]}:{row['line']}"

    def rejects(self) -> Iterator[Reject]:
        with (self.folder / REJECTS).open(encoding="utf-8") as lines:
            for entry in map(json.loads, lines):
                # The same bytes may have moved or been renamed since the build.
                file = self.files[entry["file_number"]]
                yield Reject(file, entry["line"], entry["reason"], entry["message"])


def is_whole(folder: Path) -> bool:
    """Whether every file has the size that the builder gave it."""
    try:
        sizes = read_json(folder / MANIFEST)["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, KeyError):
        return False
