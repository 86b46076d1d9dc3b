"""Records out of one sheet of an Excel workbook. A record's line is its row number."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from functools import cached_property
from typing import IO, Any

from erniekit.data.files.expansion import check_expansion
from erniekit.data.files.pasted_images import with_pasted_images
from erniekit.data.files.record import Record, Remark, Unreadable
from erniekit.data.files.tables import HEADER_SEARCH_ROWS, Headers, find_header, table_records
from erniekit.errors import DataError, ErnieKitError
from erniekit.messages import excerpt, some_of

_NOT_CALCULATED = Unreadable(
    "is a formula that was never calculated. Open the workbook in a spreadsheet, and save it."
)
_ESCAPED_CONTROL = re.compile(r"_x00([01][0-9A-Fa-f])_")
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def workbook_records(
    file: IO[bytes], name: str, sheet: str | None, headers: Headers
) -> Iterator[Record | Remark]:
    try:
        archive = zipfile.ZipFile(file)
        entries = archive.infolist()
        stored, expanded = (
            sum(getattr(e, f"{k}_size") for e in entries) for k in ("compress", "file")
        )
        check_expansion(name, stored, expanded)
        with closing(_open(file, formulas=True)) as book:
            chosen, others = _named(book, name, sheet) if sheet else _likeliest(book, headers)
            if others:
                yield Remark(
                    1,
                    f"Only the sheet {excerpt(chosen.title)} is read. The workbook also has "
                    f"{some_of(map(excerpt, others))}: add one as a source, as FILE.xlsx#SHEET.",
                )
            rows = _Sheet(file, chosen).rows()
            start = list(itertools.islice(rows, HEADER_SEARCH_ROWS))
            width = max((len(cells) for _, cells in start), default=0)
            header = find_header([c + [""] * (width - len(c)) for _, c in start], headers)
            number, remedy = header.number if header else 0, "Give each column a name."
            records = table_records(itertools.chain(start, rows), number, name, remedy)
            yield from with_pasted_images(records, archive, chosen._worksheet_path)
    except ErnieKitError:
        raise
    except Exception as error:  # The library lets its XML and zip errors through as they are.
        raise DataError(
            f"{name} is an archive, but no readable .xlsx workbook ({str(error)[:200]}). "
            "Unpack it, or save it again as .xlsx or CSV UTF-8."
        ) from None


def _open(file: IO[bytes], *, formulas: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of styles and extensions, which hold no data.
        book = openpyxl.load_workbook(
            file, read_only=True, data_only=not formulas, keep_links=False
        )
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs write too small a size, which would hide rows.
    return book


def _likeliest(book: Any, headers: Headers) -> tuple[Any, list[str]]:
    """The first visible sheet, past empty ones and a cover; and the others that hold something."""
    ranks = {}
    for sheet in book.worksheets:
        rows = ([str(cell) for cell in row if cell is not None] for row in sheet.values)
        if start := list(itertools.islice(filter(None, rows), HEADER_SEARCH_ROWS)):
            has_header = any(map(headers.strength, start))
            ranks[sheet] = sheet.sheet_state != "visible", not has_header
    first, *others = sorted(ranks, key=ranks.__getitem__) or book.worksheets[:1]
    return first, [sheet.title for sheet in others]


def _named(book: Any, name: str, wanted: str) -> tuple[Any, list[str]]:
    for sheet in book.worksheets:
        if sheet.title.strip().lower() == wanted.strip().lower():
            return sheet, []
    titles = some_of(excerpt(sheet.title) for sheet in book.worksheets)
    raise DataError(f"{name} has no sheet {excerpt(wanted)}. Name one of {titles}.")


class _Sheet:
    def __init__(self, file: IO[bytes], sheet: Any) -> None:
        self._file, self._sheet = file, sheet

    def rows(self) -> Iterator[tuple[int, list[Any]]]:
        tall, spanning = self._merged_downwards(), {}
        for line, cells in enumerate(self._sheet.iter_rows(), 1):
            if any(cell.data_type == "f" for cell in cells):
                results = next(row for number, row in self._calculated if number == line)
                texts = [
                    _text(result, is_formula=c.data_type == "f")
                    for c, result in zip(cells, results)
                ]
            else:
                texts = [_text(cell, is_formula=False) for cell in cells]
            # A cell that is merged over several rows belongs to each of them.
            for column, last in tall.get(line, ()):
                spanning[column] = last, texts[column] if column < len(texts) else ""
            spanning = {column: span for column, span in spanning.items() if span[0] >= line}
            for column, (_, text) in spanning.items() if any(texts) else ():
                texts += [""] * (column + 1 - len(texts))
                texts[column] = text
            yield line, texts

    @cached_property
    def _calculated(self) -> Iterator[tuple[int, Any]]:
        """The library gives either formulas or their results, and a missing result as empty."""
        return enumerate(_open(self._file, formulas=False)[self._sheet.title].iter_rows(), 1)

    def _merged_downwards(self) -> dict[int, list[tuple[int, int]]]:
        """By first row: the column and last row of each. When it streams, the library has none."""
        from openpyxl.utils import range_boundaries

        ranges, tail = set(), b""
        with self._sheet._get_source() as source:
            while block := source.read(1 << 20):
                ranges.update(_MERGED.findall(tail + block))
                tail = block[-64:]
        tall: dict[int, list[tuple[int, int]]] = {}
        for left, top, _, bottom in (range_boundaries(one.decode()) for one in ranges):
            tall.setdefault(top, []).append((left - 1, bottom))
        return tall


def _text(cell: Any, *, is_formula: bool) -> Any:
    value = cell.value
    if value is None:
        return _NOT_CALCULATED if is_formula and cell.data_type != "str" else ""
    if cell.data_type == "e":
        return Unreadable(f"is the error {value}. Mend the cell.")
    if isinstance(value, str):
        unescaped = _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value)
        return unescaped.replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(value) if isinstance(value, datetime.timedelta) else value.isoformat()


def _number(value: float, style: str) -> str:
    """With Excel's 15 digits. Of its styles, only those count that change what a number means."""
    if percent := re.match(r"[#,]*0(?:\.(0+))?\\?( ?)%", style):
        return f"{value * 100:.{len(percent[1] or '')}f}{percent[2]}%"
    if value != int(value):
        return f"{value:.15g}"
    digits = str(value if isinstance(value, int) else int(Decimal(f"{value:.15g}")))
    return digits.zfill(len(style)) if re.fullmatch("0+", style) else digits
