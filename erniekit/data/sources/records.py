"""A record (one row of a file), and the limits on its size, nesting and compression."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from erniekit.errors import DataError
from erniekit.utils.text import excerpt

MAX_RECORD_CHARS = 16_000_000
MAX_NESTING = 64

TOO_LARGE = f"The row is over the limit of {MAX_RECORD_CHARS:,} characters. Split it."
TOO_DEEP = f"The row nests deeper than the limit of {MAX_NESTING} levels. Flatten it."

MAX_EXPANSION = 300
ALWAYS_ALLOWED_BYTES = 64 << 20


@dataclass(frozen=True)
class Unreadable:
    """A placeholder for a cell without a usable value. Only a row that reads the cell is faulty."""

    #: The error message after the field's name, ending with the fix.
    problem: str


class Cells(dict[str, Any]):
    """A table's row. Its cells can hold a list or an object only as JSON text."""


class Record(NamedTuple):
    """One row of a file: its value, or JSON text that a worker will parse, or why it is faulty."""

    line: int
    value: Any = None
    json_text: str | None = None
    fault: str | None = None
    #: Whether it is the table's header once more, as in files that were joined.
    repeats_header: bool = False

    def load(self) -> Any:
        """Return the row's value, parsed and checked. Raises DataError for a faulty row."""
        if self.fault:
            raise DataError(self.fault)
        if self.json_text is not None:
            return parse_json(self.json_text, "The row")
        _check(self.value, 0)
        return self.value


class DataWarning(NamedTuple):
    """A warning about something in a file that is not read."""

    line: int
    text: str


def parse_json(text: str, what: str) -> Any:
    """Parse JSON within the limits. `what` names the text in the error message."""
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
    # Walking the value is slow. Without escapes or many brackets, checking the text is enough.
    if "\\u" in text or text.count("[") + text.count("{") > MAX_NESTING:
        _check(value, 0)
    else:
        _check(text, 0)
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, refusing a key that is repeated with another value."""
    value = dict(pairs)
    if len(value) == len(pairs):
        return value
    for key, item in pairs:
        if value[key] != item:
            raise DataError(f"{excerpt(key)} is there twice, with different values. Keep one.")
    return value


_decode = json.JSONDecoder(object_pairs_hook=_unique_keys).decode


def _check(value: Any, depth: int) -> None:
    """Raise DataError for a lone surrogate in any text, or for nesting beyond the limit."""
    if isinstance(value, str):
        try:
            if not value.isascii():
                value.encode()
        except UnicodeEncodeError as error:
            raise DataError(_surrogate_message(ord(value[error.start]))) from None
    elif isinstance(value, dict | list):
        if depth >= MAX_NESTING:
            raise DataError(TOO_DEEP)
        items = (*value, *value.values()) if isinstance(value, dict) else value
        for item in items:
            if not (isinstance(item, str) and item.isascii()):
                _check(item, depth + 1)


def _surrogate_message(surrogate: int) -> str:
    if 0xDC80 <= surrogate <= 0xDCFF:
        return (
            f"The byte 0x{surrogate & 0xFF:02x} is not valid in this encoding, or is half a "
            "surrogate pair. Save the file as UTF-8, or set encoding, as in encoding=gb18030 "
            "or encoding=cp1252."
        )
    return f"\\u{surrogate:x} is half a surrogate pair, often a cut emoji. Remove or complete it."


def check_expansion(name: str, stored: int, expanded: int) -> None:
    """Raise DataError if a compressed file expands beyond the limit, as a zip bomb does."""
    if expanded > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * stored):
        raise DataError(
            f"{name} expands to more than {MAX_EXPANSION} times its size, which is over the limit. "
            "If it is really data, save it without compression."
        )
