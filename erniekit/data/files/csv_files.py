"""Records out of CSV and TSV, as spreadsheets save them and as people type them."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import IO, NamedTuple

from erniekit.data.files.record import MAX_RECORD_CHARS, TOO_LARGE, Record, Remark
from erniekit.data.files.tables import (
    HEADER_SEARCH_ROWS,
    Header,
    Headers,
    Row,
    find_header,
    table_records,
)
from erniekit.errors import DataError

_SEPARATORS = ",;\t|"


class _Layout(NamedTuple):
    separator: str
    header: Header
    #: Whether the header has a space after each separator, as typed tables do.
    spaced: bool


def csv_records(text: IO[str], name: str, headers: Headers) -> Iterator[Record | Remark]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS + 1))
    layout = _find_layout(text.read(1 << 18), headers)
    text.seek(0)
    remedy = f"Put cells that contain {layout.separator!r} in double quotes."
    return table_records(_rows(_Lines(text), name, layout), layout.header.number, name, remedy)


def _find_layout(start: str, headers: Headers) -> _Layout:
    """Each separator's reading has a header, or none."""
    layouts = []
    for separator in _SEPARATORS:
        table = csv.reader(io.StringIO(start.replace("\0", "")), delimiter=separator)
        rows = list(islice(table, HEADER_SEARCH_ROWS))
        if header := find_header(rows, headers):
            cells = rows[header.number]
            spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            layouts.append(_Layout(separator, header, spaced))
    layouts.sort(key=lambda one: (one.header.rank, not one.header.is_known, -one.header.width))
    known = next((layout for layout in layouts if layout.header.is_known), None)
    if known and known.header.is_sure:
        return known
    return layouts[0] if layouts else _Layout(",", Header(0, 0, 1, False, False), False)


class _Oversized(Exception):
    pass


class _Lines:
    """Feeds the parser, and keeps a row that is over the limit from it."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self.count = 0
        #: Of the row that is being read.
        self.chars = self.quotes = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if not (line := self._read()):
            raise StopIteration
        if self.chars <= MAX_RECORD_CHARS:
            return line
        while line and (self.quotes % 2 or not line.endswith("\n")):
            line = self._read()
        raise _Oversized

    def _read(self) -> str:
        line = self._text.readline(MAX_RECORD_CHARS + 1)
        self.count += line.endswith("\n")
        self.chars += len(line)
        self.quotes += line.count('"')
        return line


def _rows(lines: _Lines, name: str, layout: _Layout) -> Iterator[Row]:
    rows = csv.reader(
        lines, delimiter=layout.separator, skipinitialspace=layout.spaced, strict=True
    )
    while True:
        line, lines.chars, lines.quotes = lines.count + 1, 0, 0
        try:
            yield line, next(rows)
        except StopIteration:
            return
        except (csv.Error, _Oversized) as error:
            fault = (
                f"A quoted cell is malformed ({str(error) or 'it is never closed'}). "
                "Put the whole cell in double quotes, and double each quote inside it."
            )
            if isinstance(error, _Oversized) and lines.quotes % 2 == 0:
                fault = TOO_LARGE
            elif lines.count > line or "end of data" in fault:  # It may have swallowed other rows.
                raise DataError(f"{name}:{line}: {fault}") from None
            yield line, fault
