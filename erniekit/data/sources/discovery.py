"""A `Source`, and where its records come from: files, a folder, a glob, memory or the hub."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import xxhash

from erniekit.config import DataArguments
from erniekit.data.sources.containers import Reading, data_suffix, read_records
from erniekit.data.sources.memory import PREFIX, is_a, is_table, load_rows, memory_records
from erniekit.data.sources.records import DataWarning, Record
from erniekit.errors import ConfigError
from erniekit.utils.files import RUN_MARK
from erniekit.utils.text import did_you_mean, some_of

# WAS-MODULE-DOC A source: data that is mixed as one, with its weight and row format.


_ROLE_FIELDS = {"role", "from"}


@dataclass(frozen=True)
class Source:
    """Data that is mixed as one. Without a `format`, each row's is recognised."""

    #: A file, folder or glob, `file.xlsx#Sheet` or `hf:NAME`. Or the rows themselves: a list, a
    #: pandas frame or a `datasets.Dataset`.
    path: str | os.PathLike[str] | Any
    weight: float | None = None
    format: str | None = None


def is_named(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def given_sources(given: Any) -> list[Source]:
    """A reader's first argument as a checked list."""
    sources = []
    for item in _one_by_one(given):
        source = item if isinstance(item, Source) else Source(item)
        valid = DataArguments(
            train_dataset_prob=() if source.weight is None else (source.weight,),
            train_dataset_type=(source.format or "auto",),
        )
        weight = next(iter(valid.train_dataset_prob), None)
        sources.append(Source(_lasting(source.path), weight, valid.train_dataset_type[0]))
    return sources


def _one_by_one(given: Any) -> list[Any]:
    if isinstance(given, Source) or is_named(given := _lasting(given)) or is_table(given):
        return [given]
    heads = [item[0] for item in given[:1] if isinstance(item, list | tuple) and item]
    if heads and isinstance(heads[0], Mapping):
        if {"prompt", "response"} <= heads[0].keys():
            raise ConfigError(
                "These lists may be sources, or conversations of Qianfan's. Give Source(rows) "
                "for each source."
            )
        return [given] if _ROLE_FIELDS & {str(key).strip().lower() for key in heads[0]} else given
    return [given] if any(isinstance(item, Mapping) for item in given) else given


def _lasting(data: Any) -> Any:
    """Rows are gone through twice, so an iterator becomes a list."""
    if is_named(data) or is_table(data):
        return data
    if is_a(data, "datasets", "DatasetDict"):
        raise ConfigError(f"This DatasetDict has the splits {', '.join(data)}. Give one of them.")
    if is_a(data, "datasets", "IterableDataset"):
        raise ConfigError("A stream of rows cannot be indexed. Load it without streaming=True.")
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise ConfigError(
            f"A {type(data).__name__} is no source. Give a path, a list of rows, a pandas frame or "
            "a datasets.Dataset."
        )
    return list(data)


def configured_sources(data: DataArguments, split: str) -> list[Source]:
    prefix = "eval" if split == "eval" and not data.eval_split else "train"
    paths, weights, formats = (
        getattr(data, f"{prefix}_dataset_{part}") for part in ("path", "prob", "type")
    )
    formats = formats * len(paths) or ["auto"] * len(paths)
    return [Source(*source) for source in zip(paths, weights or [None] * len(paths), formats)]


# WAS-MODULE-DOC The files that a path means: one file, a folder's, or a glob's.


_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt")
#: What a cache holds, and the lock file of an open workbook.
_NEVER_DATA = re.compile(
    r"(index|digest|output|skipped-rows)-[0-9a-f]{32}(\.jsonl?)?|skipped-rows\.jsonl|~\$.*"
    f"|{re.escape(RUN_MARK)}"
)
_OF_A_RUN = re.compile(
    r"settings\.yaml|reader\.json|metrics\.jsonl|checkpoint-\d+|(model|adapter)(-step-\d+)?|export"
    r"|visualdl|tensorboard|wandb|swanlab|tracking-id|last-step|defaults\.json"
    r"|export-(checkpoint-\d+|last-step|\w+-step-\d+)|report\.html|answers-(before|after)\.jsonl"
)


def files_at(given: str | os.PathLike[str]) -> tuple[list[Path], list[Path]]:
    """The files to read, in an order that is the same on every machine, and those passed over."""
    path, others = Path(given).expanduser(), []
    if path.is_file():
        return [path], []
    if path.is_dir():
        every = list(_files_under(path))
        files = [file for file in every if data_suffix(file) in _SUFFIXES]
        others = [file for file in every if data_suffix(file) not in _SUFFIXES]
        problem = f"The folder {path} holds no data file ({', '.join(_SUFFIXES)})."
        problem += (
            f" To read others, name them, as in {path}/*{others[0].suffix}." if others else ""
        )
    elif path.exists():
        files, problem = [], f"{path} is a pipe or device. Save its content to a file first."
    else:
        fixed = next((n for n, part in enumerate(path.parts) if re.search(r"[*?[]", part)), 0)
        matches = map(Path, glob.glob(str(path), recursive=True))
        files = [
            f for f in matches if not any(map(_is_ours, [f, *f.parents][: len(f.parts) - fixed]))
        ]
        neighbours = [file.name for file in path.parent.glob("*")]
        hint = did_you_mean(path.name, neighbours) or f" Relative paths start at {Path.cwd()}."
        problem = f"There is no data file {path}.{hint}"
    if broken := [file for file in files if not file.exists()]:
        raise ConfigError(f"{broken[0]} is a link that leads nowhere. Fix it or remove it.")
    files = sorted(file for file in files if file.is_file())
    if not files:
        raise ConfigError(problem)
    return files, sorted(others)


def _files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, which `rglob` does not, but never around a circle as `glob` does."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            if not path.name.startswith(".") and not _is_ours(path):
                yield from _files_under(path, (*above, real)) if path.is_dir() else [path]


def _is_ours(path: Path) -> bool:
    """`output_dir` and `cache_dir` may lie among the data."""
    if _OF_A_RUN.fullmatch(path.name):
        return all((path.parent / name).exists() for name in ("settings.yaml", "reader.json"))
    return bool(_NEVER_DATA.fullmatch(path.name))


# WAS-MODULE-DOC Where a source's records come from: files, rows in memory, or a data set of the
# hub.


#: Takes a file, and returns a digest of its content.
Digest = Callable[[Path], str]


class RecordSource(Protocol):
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

    def records(self, reading: Reading) -> Iterator[Record | DataWarning]: ...

    def bytes_read(self) -> int: ...


class Found(NamedTuple):
    name: str
    origins: list[RecordSource]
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

    def records(self, reading: Reading) -> Iterator[Record | DataWarning]:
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
