"""Which format a row has, after the user's `columns` and dataset type have had their say."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from erniekit import registry
from erniekit.data.rows.fields import Fields, fields_of, names_of
from erniekit.data.rows.row_format import RowFormat
from erniekit.errors import ConfigError, DataError
from erniekit.messages import did_you_mean

#: The names of a preference row's two answers, beside a prompt of any format.
CANDIDATES = (("chosen", "rejected"), ("chosen_response", "rejected_response"))


@cache
def formats() -> dict[str, RowFormat]:
    return {name: registry.load(line)() for name, line in registry.ROW_FORMATS.items()}


@cache
def known_fields() -> frozenset[str]:
    own = ((*form.markers, *form.fields) for form in formats().values())
    return frozenset({"system", "tools"}.union(*CANDIDATES, *own))


def format_of(fields: Fields) -> RowFormat | None:
    for form in formats().values():
        if not fields.keys().isdisjoint(form.markers):
            return form
    return None


def is_header(names: Iterable[str]) -> bool:
    """Whether a table row reads as the column names of a known format."""
    known = known_fields().intersection(name.lower() for name in names)
    return len(known) > 1 or any(known.intersection(form.sufficient) for form in formats().values())


def check_column_settings(columns: Iterable[tuple[str, str]]) -> None:
    for ours, _ in columns:
        if ours not in known_fields():
            raise ConfigError(
                f"columns: '{ours}' is no known field.{did_you_mean(ours, known_fields())} "
                "The known field goes first and your name second, as in prompt:Message."
            )


def with_columns(record: Any, columns: Iterable[tuple[str, str]]) -> Fields:
    """Rename the user's columns to known fields. A file without them is left as it is."""
    fields = fields_of(record)
    found = {ours: theirs.lower() for ours, theirs in columns if theirs.lower() in fields}
    if not found:
        return fields
    # A mapped prompt must win over a column that happens to mark another format.
    mapped = [form for form in formats().values() if not found.keys().isdisjoint(form.markers)]
    rivals = _markers_besides(mapped) if mapped else set()
    kept = {k: v for k, v in fields.items() if k not in rivals and k not in found.values()}
    return kept | {ours: fields[theirs] for ours, theirs in found.items()}


def check_columns(record: Any, columns: Iterable[tuple[str, str]]) -> None:
    """Raise if the row lacks a column that the user mapped."""
    fields = fields_of(record)
    for _, theirs in columns:
        if theirs.lower() not in fields:
            hint = did_you_mean(theirs, fields) or " Map one of those."
            raise DataError(f"columns names {theirs!r}, and the row has {names_of(fields)}.{hint}")


def only_format(record: Any, name: str) -> Fields:
    """Hide the fields that mark other formats, so that the row can be read as `name` alone."""
    fields, form = fields_of(record), formats()[name]
    if fields.keys().isdisjoint(form.markers):
        raise DataError(
            f"The type is set to {name}, which needs the field '{form.markers[0]}', and the row "
            f"has {names_of(fields)}. Change the dataset's type, or remove it to have it "
            "recognised."
        )
    others = _markers_besides([form])
    return {key: value for key, value in fields.items() if key not in others}


def _markers_besides(chosen: list[RowFormat]) -> set[str]:
    return {marker for form in formats().values() if form not in chosen for marker in form.markers}
