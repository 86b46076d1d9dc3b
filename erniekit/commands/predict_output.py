"""Write `predict`'s answers as JSON Lines, CSV or Excel, and keep its progress until then.

Text stays text in every format: no cell becomes a formula, and none is cut off.
"""

import contextlib
import csv
import datetime
import errno
import io
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from erniekit.data.sources.records import Unreadable
from erniekit.errors import ConfigError
from erniekit.utils import files
from erniekit.utils.disk_list import DiskList

#: Writers go through them several times.
Rows = Iterable[dict[str, Any]]

#: Version 1 has no `reading`. That of version 2 hid Qwen's box tokens, so it is not compared.
PROGRESS_VERSION = 3
#: Excel's limits: UTF-16 units in a cell, and rows below the header.
_CELL_UNITS, _SHEET_ROWS = 32_767, 1_048_575
_LIKE_A_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)(\s*[-=+@＝＋－＠]|[\t\r])")
# XML cannot hold the first, and Excel would read the second as one of them.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def check_output(path: Path, rows: int = 0) -> None:
    """Refuse a path of an unknown format, or whose format cannot hold this many rows."""
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise ConfigError(f"--output: {path} is no file that ends in {', '.join(_WRITERS)}.")
    if path.suffix.lower() == ".xlsx" and rows > _SHEET_ROWS:
        raise ConfigError(f"A sheet holds {_SHEET_ROWS:,} rows, and not {rows:,}. Write .jsonl.")


def write_rows(path: Path, rows: Rows, last: list[str]) -> None:
    """Write the rows atomically, in the path's format. The columns `last` follow all others."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if name not in last] + [n for n in last if n in names]
    files.remove_partials(path)
    with files.atomic_file(path) as partial:
        _WRITERS[path.suffix.lower()](partial, rows, columns)


def _write_jsonl(path: Path, rows: Rows, columns: list[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(_as_json(row) + "\n" for row in rows)


def _write_csv(path: Path, rows: Rows, columns: list[str]) -> None:
    def text(value: Any) -> str:
        cell = _cell_value(value)
        if isinstance(cell, str):
            return "'" + cell if _LIKE_A_FORMULA.match(cell) else cell
        return "" if cell is None else _as_json(cell).strip('"')

    def table() -> Iterator[list[str]]:
        yield list(map(text, columns))
        for row in rows:
            yield [text(row.get(name)) for name in columns]

    # Excel needs a byte-order mark to read more than ASCII, and some programs misread one.
    is_plain = all(cell.isascii() for cells in table() for cell in cells)
    with path.open("w", encoding="utf-8" if is_plain else "utf-8-sig", newline="") as file:
        csv.writer(file).writerows(table())


def _write_xlsx(path: Path, rows: Rows, columns: list[str]) -> None:
    import openpyxl

    path.touch()  # A folder that cannot be written fails before the slow part.
    book, content = openpyxl.Workbook(write_only=True), io.BytesIO()
    sheet = book.create_sheet("answers")
    try:
        _fill_sheet(sheet, rows, columns)
        book.save(content)
    except Exception as error:
        # The sheet goes through a temporary file. Left open, it prints a traceback at exit.
        for stream in (sheet._rows, sheet._writer):
            with contextlib.suppress(Exception):
                stream.close()
        if code := getattr(errno, str(error).removeprefix("IO_"), None):  # As lxml names it.
            raise OSError(code, os.strerror(code)) from None
        raise
    path.write_bytes(content.getbuffer())


def _fill_sheet(sheet: Any, rows: Rows, columns: list[str]) -> None:
    """Append the rows. A column with overlong text is followed by `NAME (2)` and so on."""
    from openpyxl.cell import WriteOnlyCell

    def cell(value: Any) -> Any:
        result = WriteOnlyCell(sheet, value)
        if isinstance(value, str):
            result.data_type, result.number_format = "s", "@"
        return result

    def table() -> Iterator[list[list[Any]]]:
        for row in rows:
            yield [list(_excel_cells(_cell_value(row.get(name)))) for name in columns]

    widths = [1] * len(columns)
    for cells in table():
        widths = [max(width, len(parts)) for width, parts in zip(widths, cells)]
    sheet.append(
        cell(next(_excel_cells(f"{name} ({number + 1})" if number else str(name))))
        for name, width in zip(columns, widths)
        for number in range(width)
    )
    for cells in table():
        padded = (parts + [None] * (width - len(parts)) for parts, width in zip(cells, widths))
        sheet.append([cell(part) for parts in padded for part in parts])


def _excel_cells(value: Any) -> Iterator[Any]:
    """Yield the Excel cells for one value: several for text that is too long for one."""
    if not isinstance(value, str):
        # Excel keeps 15 digits of a number, and knows no time zone.
        is_too_long = isinstance(value, int) and abs(value) >= 10**15
        yield str(value) if is_too_long or getattr(value, "tzinfo", None) else value
        return
    escaped = _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
    if len(escaped.encode("utf-16-le")) <= 2 * _CELL_UNITS:
        yield escaped
    else:
        yield from _excel_cells(value[: len(value) // 2])
        yield from _excel_cells(value[len(value) // 2 :])


def _cell_value(value: Any) -> Any:
    """Convert a value to a type that a table's cell can hold."""
    if isinstance(value, dict | list | tuple):
        return _as_json(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    plain = str | int | float | datetime.date | datetime.time | None
    return value if isinstance(value, plain) else _as_text(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_as_text)


def _as_text(value: Any) -> str | None:
    """Return the text for a value that JSON has no type for."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    return None if isinstance(value, Unreadable) else str(value)


_WRITERS: dict[str, Callable[[Path, Rows, list[str]], None]] = {
    ".jsonl": _write_jsonl,
    ".csv": _write_csv,
    ".xlsx": _write_xlsx,
}


class PredictProgress:
    """The answers so far, in `OUTPUT.partial`, from which an interrupted job resumes.

    The file has a header with the job's fingerprint, and then a line for each finished answer.
    """

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.partial")
        self._answers: DiskList[dict[str, Any]] = DiskList()
        #: By row number, the answer's place in that list.
        self._places: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, row: int) -> bool:
        return row in self._places

    def __getitem__(self, row: int) -> dict[str, Any]:
        return self._answers[self._places[row]]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, self._places)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from writing the same progress."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with files.try_lock(self.path.with_name(f".{self.path.name}.lock")) as is_held:
            if is_held is False:
                raise ConfigError(
                    f"Another command is writing {self.path}. Wait, or choose another --output."
                )
            yield

    def begin(self, fingerprint: str, decoding: str) -> None:
        """Load the answers that the same job has left, and refuse those of another.

        `fingerprint` covers the sampled tokens, and `decoding` how they become an answer.
        """
        header = {
            "format_version": PROGRESS_VERSION,
            "fingerprint": fingerprint,
            "reading": decoding,
        }
        is_new = not (self.path.exists() and self.path.stat().st_size)
        lines = iter([header]) if is_new else files.iter_json_lines(self.path)
        first: Any = next(lines, None)
        if not (isinstance(first, dict) and first.keys() >= {"format_version", "fingerprint"}):
            raise ConfigError(
                f"{self.path} is in the way, and erniekit did not write it. Move it, or choose "
                "another --output."
            )
        if first["format_version"] in (1, 2):
            first |= {"format_version": PROGRESS_VERSION, "reading": decoding}
        if first != header and next(lines, None):
            raise ConfigError(
                f"{self.path} has answers for other rows, weights or settings. Put those back to "
                "resume, delete the file to start again, or choose another --output."
            )
        for line in lines:
            self._remember(line)
        # Written anew, since a kill may have left half a line at its end.
        with files.atomic_file(self.path) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for line in itertools.chain([header], self))

    def add(self, row: int, answer: dict[str, Any]) -> None:
        line = answer | {"row": row}
        with files.with_filename(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        self._remember(line)

    def _remember(self, line: dict[str, Any]) -> None:
        self._places[line["row"]] = len(self._answers)
        self._answers.append(line)
