"""A record (one row of a file), and the limits on its size, nesting and compression."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from erniekit.errors import DataError
from erniekit.utils.text import excerpt

# WAS-MODULE-DOC One row of a file, and the limits on it.


MAX_RECORD_CHARS = 16_000_000
MAX_NESTING = 64

TOO_LARGE = f"The row is over the limit of {MAX_RECORD_CHARS:,} characters. Split it."
TOO_DEEP = f"The row nests deeper than the limit of {MAX_NESTING} levels. Flatten it."


@dataclass(frozen=True)
class Unreadable:
    """Stands for a cell that has no value. Only a row that uses the cell is faulty."""

    #: Follows the field's name, and ends with the remedy.
    problem: str


class Cells(dict[str, Any]):
    """A table's row, which can hold a list or an object only as JSON text."""


class Record(NamedTuple):
    """Holds a value, JSON text that a worker will parse, or the reason why it holds neither."""

    line: int
    value: Any = None
    json_text: str | None = None
    fault: str | None = None
    #: Whether it is the table's header once more, as in files that were joined.
    repeats_header: bool = False

    def load(self) -> Any:
        if self.fault:
            raise DataError(self.fault)
        if self.json_text is not None:
            return parse_json(self.json_text, "The row")
        _check(self.value, 0)
        return self.value


class DataWarning(NamedTuple):
    """What a file has besides its records, and is not read."""

    line: int
    text: str


def parse_json(text: str, what: str) -> Any:
    try:
        value = _decode(text)
    except RecursionError:
        raise DataError(TOO_DEEP) from None
    except DataError:
        raise
    except ValueError as error:
        _check(text, 0)
        cause = f"{error.msg}, column {error.colno}" if hasattr(error, "colno") else error  # type: ignore[attr-defined]
        raise DataError(
            f"{what} is not valid JSON ({cause}). Use double quotes, and keep a row on one line."
        ) from None
    # Walking the value is slow, and its text shows at a glance if that can find anything.
    if "\\u" in text or text.count("[") + text.count("{") > MAX_NESTING:
        _check(value, 0)
    else:
        _check(text, 0)
    return value


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    for key, item in pairs if len(value) < len(pairs) else ():
        if value[key] != item:
            raise DataError(f"{excerpt(key)} is there twice, with different values. Keep one.")
    return value


_decode = json.JSONDecoder(object_pairs_hook=_without_twins).decode


def _check(value: Any, depth: int) -> None:
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError as error:
            raise DataError(_not_text(ord(value[error.start]))) from None
    elif isinstance(value, dict | list):
        if depth >= MAX_NESTING:
            raise DataError(TOO_DEEP)
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            if not (isinstance(item, str) and item.isascii()):
                _check(item, depth + 1)


def _not_text(surrogate: int) -> str:
    if 0xDC80 <= surrogate <= 0xDCFF:
        return (
            f"The byte 0x{surrogate & 0xFF:02x} is not valid in this encoding, or is half a "
            "surrogate pair. Save the file as UTF-8, or set encoding, as in encoding=gb18030 "
            "or encoding=cp1252."
        )
    return f"\\u{surrogate:x} is half a surrogate pair, often a cut emoji. Remove or complete it."


MAX_EXPANSION = 300
ALWAYS_ALLOWED_BYTES = 64 << 20


def check_expansion(name: str, stored: int, expanded: int) -> None:
    """The limit on how far a compressed file may expand."""
    if expanded > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * stored):
        raise DataError(
            f"{name} expands to more than {MAX_EXPANSION} times its size, which is over the limit. "
            "If it is really data, save it without compression."
        )
