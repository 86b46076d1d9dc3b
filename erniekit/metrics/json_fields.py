"""The share of the reference's JSON fields that the answer has right."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from erniekit.data.files.record import parse_json
from erniekit.data.text.replies import Reply
from erniekit.metrics.metric import Metric, Pair, Table, accuracies, are_equal

_Path = tuple[str | int, ...]


class JsonFields(Metric):
    needs = "a JSON object or list"

    def score(self, prediction: Reply, reference: Reply) -> float | None:
        marks = [is_right for _, is_right in _marks(prediction, reference)]
        return sum(marks) / len(marks) if marks else None

    def table(self, pairs: Sequence[Pair]) -> Table:
        return accuracies((_name(path), mark) for pair in pairs for path, mark in _marks(*pair))


def _marks(prediction: Reply, reference: Reply) -> Iterator[tuple[_Path, bool]]:
    meant = _value_in(reference.text, "{[")
    said = dict(_leaves(_value_in(prediction.text, "[" if isinstance(meant, list) else "{"), ()))
    for path, value in _leaves(meant, ()) if meant is not None else ():
        yield path, path in said and are_equal(said[path], value)


def _value_in(text: str, brackets: str) -> Any:
    """What begins at the first of these brackets, so words or a code fence may be around it."""
    start = min((text.index(bracket) for bracket in brackets if bracket in text), default=len(text))
    try:
        return parse_json(text[start : json.JSONDecoder().raw_decode(text, start)[1]], "It")
    except (ValueError, RecursionError):
        return None


def _leaves(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, key))
    else:
        yield path, value


def _name(path: _Path) -> str:
    return "".join("[]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")
