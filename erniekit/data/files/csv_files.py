"""Records out of tables: CSV and TSV as spreadsheets save them, and Parquet."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from erniekit.data.files.record import MAX_RECORD_CHARS, TOO_LARGE, Record
from erniekit.errors import DataError

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_ROWS = 30


def csv_records(
    text: IO[str], path: Path, is_header: Callable[[Iterable[str]], bool]
) -> Iterator[Record]:
    """Cells stay the text that they are: "007", "1e5" and "null" are not converted."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    separator, title_rows, spaced = _find_header(text.read(1 << 18), is_header)
    text.seek(0)
    rows = csv.reader(
        _bounded_lines(text, path), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    header: list[str] = []
    for number in range(1 << 62):
        line = rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            fault = (
                f"A quoted cell is malformed ({error}). Put the whole cell in double quotes, "
                "and double each quote inside it."
            )
            if rows.line_num > line or not header:  # It may have swallowed other rows.
                raise DataError(f"{path}:{line}: {fault}") from None
            yield Record(line, fault=fault)
            continue
        if number < title_rows or not any(map(str.strip, cells)):
            continue
        if not header:
            header = _column_names(cells, f"{path}:{line}")
        elif [cell.strip() for cell in cells] != header:  # Joined files repeat their header.
            yield _row(line, header, cells, separator)


def _row(line: int, header: list[str], cells: list[str], separator: str) -> Record:
    named = max(column for column, name in enumerate(header) if name) + 1
    if any(map(str.strip, cells[named:])):
        fault = (
            f"The row has {len(cells)} cells and the header names {named}. "
            f"Put cells that contain {separator!r} in double quotes."
        )
        return Record(line, fault=fault)
    cells += [""] * (len(header) - len(cells))
    return Record(line, {name: cell for name, cell in zip(header, cells) if name})


def _column_names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    for name, count in Counter(name.lower() for name in names if name).items():
        if count > 1:
            raise DataError(f"{place}: {count} columns are named {name!r}. Rename all but one.")
    return names


def _bounded_lines(text: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise DataError(f"{path}:{number}: {TOO_LARGE}")
        yield line


class _Layout(NamedTuple):
    separator: str
    title_rows: int
    #: Whether the header has a space after each separator, as typed tables do.
    spaced: bool


#: The row's number, two tie-breakers, and the layout. The least one wins.
_Candidate = tuple[int, int, int, _Layout]


def _find_header(start: str, is_header: Callable[[Iterable[str]], bool]) -> _Layout:
    """Each separator's reading of each leading row is a candidate."""
    lone: list[_Candidate] = []
    known: list[_Candidate] = []
    unknown: list[_Candidate] = []
    has_columns = False
    for preference, separator in enumerate(_SEPARATORS):
        table = csv.reader(io.StringIO(start.replace("\0", "")), delimiter=separator)
        rows = list(islice(table, _HEADER_SEARCH_ROWS))
        filled = [[cell.strip(' "\t') for cell in cells if cell.strip()] for cells in rows]
        widths = [len(cells) for cells, names in zip(rows, filled) if names]
        for number, (cells, names) in enumerate(zip(rows, filled)):
            spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            layout = _Layout(separator, number, spaced)
            alike = widths.count(len(cells))
            fits_most_rows = len(names) > 1 and alike > len(widths) / 2
            if is_header(names):
                (known if names[1:] else lone).append((number, -len(names), preference, layout))
                has_columns |= fits_most_rows
            elif fits_most_rows:  # For names that only the user's own parser knows.
                unknown.append((number, -alike, preference, layout))
    # A lone "Messages" is a title above a table of several columns, and otherwise the header.
    candidates = known if has_columns else known + lone or unknown
    return min(candidates)[-1] if candidates else _Layout(",", 0, False)


def parquet_records(file: IO[bytes], path: Path) -> Iterator[Record]:
    """A record's line is its row number."""
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(256, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            if len(repr(row)) > MAX_RECORD_CHARS:
                yield Record(number, fault=TOO_LARGE)
            else:
                yield Record(number, {key: _without_nulls(cell) for key, cell in row.items()})
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} is not readable Parquet ({error}). Write it again.") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all rows, as nulls. Those were never in the data."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
