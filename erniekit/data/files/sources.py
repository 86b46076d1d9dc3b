"""A source: data that is mixed as one, with its weight and row format."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from erniekit.config import DataArguments
from erniekit.data.files.memory import is_a, is_table
from erniekit.errors import ConfigError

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
