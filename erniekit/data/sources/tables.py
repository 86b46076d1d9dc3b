"""Records from CSV and TSV, and the header detection that worksheets share with them."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

from erniekit.data.sources.records import MAX_RECORD_CHARS, TOO_LARGE, Cells, DataWarning, Record
from erniekit.errors import DataError

HEADER_SEARCH_ROWS = 30

#: A line number, with the row's cells or with why the row is faulty.
Row = tuple[int, list[Any] | str]

_SEPARATORS = ",;\t|"


class Headers(NamedTuple):
    """The rules by which a row is recognised as a table's header."""

    #: How well names read as a header: 0 not at all, 1 by one known name, 2 by several.
    strength: Callable[[Iterable[str]], int]
    #: Whether a custom reader may know column names that we don't.
    may_be_unknown: bool


class Header(NamedTuple):
    """A row that was found to be a table's header."""

    #: Its index among the rows.
    number: int
    #: The index by which separators are compared: its own, or that of a title that it won over.
    rank: int
    width: int
    #: Whether it has a known column name.
    is_known: bool
    #: Whether its names are so surely a header that a table above it is not one.
    is_sure: bool


def find_header(rows: list[list[Any]], headers: Headers) -> Header | None:
    """Find the header among a table's first rows.

    It is the first row with known column names. Such a row wins over titles above it, but not over
    a table's own rows. Without known names, it is the first row that is as full as most.
    """
    filled = [_filled_cells(cells) for cells in rows]
    widths = [len(cells) for cells, names in zip(rows, filled) if names]
    wide = [number for number, names in enumerate(filled) if names[1:]]
    fitting = [number for number in wide if widths.count(len(rows[number])) > len(widths) / 2]
    lone_title = None
    for number, names in enumerate(filled):
        if not (strength := headers.strength(names)):
            continue
        is_sure = strength > 1 and not headers.may_be_unknown
        if not is_sure and _data_rows_above(filled, number):
            continue
        # A lone "Messages" is a title above a table of several columns, and otherwise the header.
        following = next((other for other in wide if other > number), None)
        if not names[1:] and following is not None and headers.strength(filled[following]):
            below = [len(rows[other]) for other in range(following, len(rows)) if filled[other]]
            is_title = not any(filled[number + 1 : following]) or following in fitting
            if is_title and below.count(len(rows[following])) > len(below) / 2:
                lone_title = number if lone_title is None else lone_title
                continue
        rank = number if lone_title is None else lone_title
        return Header(number, rank, len(names), is_known=True, is_sure=is_sure)
    if not fitting:
        return None
    # In a sheet, a title is as wide as the table, but fewer of its cells are filled.
    common_width = Counter(len(filled[number]) for number in fitting).most_common(1)[0][0]
    first = next(number for number in fitting if len(filled[number]) >= common_width)
    return Header(first, first, widths.count(len(rows[first])), is_known=False, is_sure=False)


def _filled_cells(cells: list[Any]) -> list[str]:
    return [str(cell).strip(' "\t') for cell in cells if _is_filled(cell)]


def _is_filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _data_rows_above(filled: list[list[str]], number: int) -> int:
    """Count the rows directly above this one that have several cells, and no fewer than it has."""
    count = 0
    while count < number and len(filled[number - count - 1]) >= max(2, len(filled[number])):
        count += 1
    return count


def table_records(
    rows: Iterator[Row], header_number: int, name: str, hint: str
) -> Iterator[Record | DataWarning]:
    """Yield a record for each row below the header, keeping cells as text.

    `hint` ends the error for a row with too many cells.
    """
    above: list[tuple[int, list[str]]] = []
    for line, cells in rows:
        if isinstance(cells, str):
            raise DataError(f"{name}:{line}: {cells}")
        above.append((line, _filled_cells(cells)))
        if len(above) > header_number and above[-1][1]:
            break
    else:
        return
    header = _column_names(cells, f"{name}:{line}")
    yield from _report_rows_above(above)
    named = [(column, title) for column, title in enumerate(header) if title]
    gaps = [column for column in range(named[-1][0]) if not header[column]]
    first, width = named[0][0], named[-1][0] + 1
    for line, cells in rows:
        if isinstance(cells, str):
            yield Record(line, fault=cells)
            continue
        if not any(map(_is_filled, cells)):
            continue
        if cells[0] == "```" and above[0][1][:1] and above[0][1][0].startswith("```"):
            yield DataWarning(line, "The row closes a Markdown code block, so it is ignored.")
            continue
        if any(map(_is_filled, cells[width:])):
            fault = f"The row has {len(cells)} cells and the header names {width}. {hint}"
            yield Record(line, fault=fault)
            continue
        cells += [""] * (width - len(cells))
        if _repeats_title(cells[first], header[first]) and all(
            _repeats_title(cells[n], t) for n, t in named
        ):
            yield Record(line, repeats_header=True)
            continue
        for column in gaps:
            if _is_filled(cells[column]):
                yield DataWarning(line, f"Column {column + 1} has no name, so it is not used.")
        yield Record(line, Cells({title: cells[column] for column, title in named}))


def _repeats_title(cell: Any, title: str) -> bool:
    return isinstance(cell, str) and cell.strip(" \t\ufeff").lower() == title.lower()


def _report_rows_above(rows: list[tuple[int, list[str]]]) -> Iterator[Record | DataWarning]:
    """Report the rows above the header, which is the last of `rows`.

    Titles get a warning, and rows that look like data are faulty.
    """
    *above, (header_line, _) = rows
    table = _data_rows_above([names for _, names in rows], len(above))
    for number, (line, names) in enumerate(above):
        if table > 1 and number >= len(above) - table:
            fault = (
                f"The row is above the header in line {header_line}, and looks like data. Move the "
                "header to the top, or put an empty row between the two if this is a title."
            )
            yield Record(line, fault=fault)
        elif names and not names[0].startswith("sep="):
            yield DataWarning(line, "The row is above the header, so it is ignored as a title.")


def _column_names(cells: list[Any], place: str) -> list[str]:
    names = [str(cell).strip() for cell in cells]
    for name, count in Counter(name.lower() for name in names if name).items():
        if count > 1:
            spelled = next(title for title in names if title.lower() == name)
            raise DataError(f"{place}: {count} columns are named {spelled!r}. Rename all but one.")
    return names


class _CsvLayout(NamedTuple):
    """How a CSV file is written."""

    separator: str
    header: Header
    #: Whether the header has a space after each separator, as typed tables do.
    spaced: bool


def csv_records(text: IO[str], name: str, headers: Headers) -> Iterator[Record | DataWarning]:
    """Read CSV or TSV, as spreadsheets save it and as people type it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS + 1))
    layout = _find_layout(text.read(1 << 18), headers)
    text.seek(0)
    hint = f"Put cells that contain {layout.separator!r} in double quotes."
    return table_records(_csv_rows(_Lines(text), name, layout), layout.header.number, name, hint)


def _find_layout(start: str, headers: Headers) -> _CsvLayout:
    """Try each separator on the file's start, and choose the one that gives the best header."""
    layouts = []
    for separator in _SEPARATORS:
        table = csv.reader(io.StringIO(start.replace("\0", "")), delimiter=separator)
        rows = list(islice(table, HEADER_SEARCH_ROWS))
        if header := find_header(rows, headers):
            cells = rows[header.number]
            spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            layouts.append(_CsvLayout(separator, header, spaced))
    layouts.sort(key=lambda item: (item.header.rank, not item.header.is_known, -item.header.width))
    known = next((layout for layout in layouts if layout.header.is_known), None)
    if known and known.header.is_sure:
        return known
    first_row = Header(number=0, rank=0, width=1, is_known=False, is_sure=False)
    return layouts[0] if layouts else _CsvLayout(",", first_row, spaced=False)


class _Oversized(Exception):
    """Raised through the CSV parser for a row over the size limit."""


class _Lines:
    """The lines that the CSV parser reads. A row over the size limit is skipped unparsed."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self.count = 0
        #: The characters and quotes so far in the current row.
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
        if line.endswith("\n"):
            self.count += 1
        self.chars += len(line)
        self.quotes += line.count('"')
        return line


def _csv_rows(lines: _Lines, name: str, layout: _CsvLayout) -> Iterator[Row]:
    """Yield each row's first line, with its cells or with why it is faulty."""
    rows = csv.reader(
        lines, delimiter=layout.separator, skipinitialspace=layout.spaced, strict=True
    )
    while True:
        line = lines.count + 1
        lines.chars = lines.quotes = 0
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
