"""A source: one file, folder or glob, with its weight and row format."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from erniekit.config import DataArguments
from erniekit.errors import ConfigError
from erniekit.messages import did_you_mean

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")


@dataclass(frozen=True)
class Source:
    """Data that is mixed as one. Without a `format`, each row's is recognised."""

    path: str | os.PathLike[str]
    weight: float | None = None
    format: str | None = None


def given_sources(
    given: str | os.PathLike[str] | Source | Sequence[str | os.PathLike[str] | Source],
) -> list[Source]:
    """A reader's first argument as a checked list."""
    sources = []
    for item in [given] if isinstance(given, str | os.PathLike | Source) else given:
        source = item if isinstance(item, Source) else Source(item)
        valid = DataArguments(
            train_dataset_prob=() if source.weight is None else (source.weight,),
            train_dataset_type=(source.format or "auto",),
        )
        weight = next(iter(valid.train_dataset_prob), None)
        sources.append(Source(source.path, weight, valid.train_dataset_type[0]))
    return sources


def configured_sources(data: DataArguments, split: str) -> list[Source]:
    prefix = "eval" if split == "eval" and not data.eval_split else "train"
    paths, weights, formats = (
        getattr(data, f"{prefix}_dataset_{part}") for part in ("path", "prob", "type")
    )
    formats = formats * len(paths) or ["auto"] * len(paths)
    return [Source(*source) for source in zip(paths, weights or [None] * len(paths), formats)]


def source_files(source: Source) -> list[Path]:
    """The source's files, in an order that is the same on every machine."""
    path = Path(source.path).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [file for file in _files_under(path) if data_suffix(file) in _SUFFIXES]
        problem = f"The folder {path} holds no data file ({', '.join(_SUFFIXES)})."
    elif path.exists():
        files, problem = [], f"{path} is a pipe or device. Save its content to a file first."
    else:
        files = [Path(match) for match in glob.glob(str(path), recursive=True)]
        neighbours = [file.name for file in path.parent.glob("*")]
        hint = did_you_mean(path.name, neighbours) or f" Relative paths start at {Path.cwd()}."
        problem = f"There is no data file {path}.{hint}"
    if broken := [file for file in files if not file.exists()]:
        raise ConfigError(f"{broken[0]} is a link that leads nowhere. Mend it or remove it.")
    files = sorted(file for file in files if file.is_file())
    if not files:
        raise ConfigError(problem)
    return files


def _files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, which `rglob` does not, but never around a circle as `glob` does."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            if not path.name.startswith("."):
                yield from _files_under(path, (*above, real)) if path.is_dir() else [path]


def data_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
