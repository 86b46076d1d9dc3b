"""Records from one sheet of an Excel workbook, with the images that are pasted over its rows.

A record's line is its row number.
"""

import datetime
import itertools
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from typing import IO, Any

import numpy as np

from erniekit.data.sources.records import Cells, DataWarning, Record, Unreadable, check_expansion
from erniekit.data.sources.tables import HEADER_SEARCH_ROWS, Headers, find_header, table_records
from erniekit.errors import DataError, ErnieKitError
from erniekit.utils.text import excerpt, some_of

#: The field in which a row gets the images that are pasted over it.
PASTED_IMAGES = "pasted_images"
_EMU_PER_POINT = 12_700
_DEFAULT_ROW_POINTS = 15.0
_HEIGHTS = re.compile(rb'<(?:\w+:)?row\b[^>]*?\br="(\d+)"[^>]*?\bht="([\d.]+)"')
_DEFAULT_HEIGHT = re.compile(rb'\bdefaultRowHeight="([\d.]+)"')
_MERGED_CELLS = re.compile(
    rb'<(?:\w+:)?mergeCell\b[^>]*?\bref="([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})"'
)
_LAST_LINE = 1 << 20
_EMBED = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}embed"

_NOT_CALCULATED = Unreadable(
    "is a formula that was never calculated. Open the workbook in a spreadsheet, and save it."
)
_ESCAPED_CONTROL = re.compile(r"_x00([01][0-9A-Fa-f])_")


def with_pasted_images(
    records: Iterator[Record | DataWarning], archive: zipfile.ZipFile, sheet_path: str
) -> Iterator[Record | DataWarning]:
    """Add to each record the images that float over its row, in the field PASTED_IMAGES.

    An image belongs to the row under its top edge, or to the next if that edge is in the row's
    lower half. Over a merged cell, it belongs to all of that cell's rows.
    """
    found = _images_by_lines(archive, sheet_path)
    waiting = sorted(found, key=lambda lines: lines.start, reverse=True)
    current: list[range] = []
    unread = set(found)
    for record in records:
        if isinstance(record, Record) and isinstance(record.value, Cells):
            while waiting and waiting[-1].start <= record.line:
                current.append(waiting.pop())
            current = [lines for lines in current if record.line in lines]
            unread.difference_update(current)
            if images := sorted(image for lines in current for image in found[lines]):
                record.value[PASTED_IMAGES] = [archive.read(path) for _, path in images]
        yield record
    for line in sorted(lines.start for lines in unread):
        yield DataWarning(
            line, "An image is pasted here, beside no row of data, so it is not read."
        )


def _images_by_lines(
    archive: zipfile.ZipFile, sheet_path: str
) -> dict[range, list[tuple[int, str]]]:
    """Map each range of rows to its images, as (column, path in the archive)."""
    from openpyxl.xml.functions import fromstring

    found: dict[range, list[tuple[int, str]]] = defaultdict(list)
    for drawing in _linked_parts(archive, sheet_path, "/drawing").values():
        if not (files := _linked_parts(archive, drawing, "/image")):
            continue
        layout = _SheetLayout(archive.read(sheet_path))
        for anchor in fromstring(archive.read(drawing)):
            line, column = layout.cell_under(anchor)
            for image in anchor.iterfind(".//{*}blip"):
                if path := files.get(image.get(_EMBED)):
                    found[layout.merged_lines(line, column)].append((column, path))
    return found


class _SheetLayout:
    """The heights of a sheet's rows in points, and its merged cells."""

    def __init__(self, sheet: bytes) -> None:
        from openpyxl.utils import range_boundaries

        self._heights = {int(line): float(height) for line, height in _HEIGHTS.findall(sheet)}
        stated = _DEFAULT_HEIGHT.search(sheet)
        self._default_height = (float(stated[1]) if stated else 0) or _DEFAULT_ROW_POINTS
        merged = [range_boundaries(cells.decode()) for cells in _MERGED_CELLS.findall(sheet)]
        self._merged = np.array(merged, np.int64).reshape(-1, 4)

    def cell_under(self, anchor: Any) -> tuple[int, int]:
        """Return the row and column, counted from 1, to which an image's anchor belongs."""
        row, offset, column = (
            int(anchor.findtext(f".//{{*}}from/{{*}}{name}", "0"))
            for name in ("row", "rowOff", "col")
        )
        if (position := anchor.find("{*}pos")) is not None:  # Counted from the sheet's corner.
            offset = int(position.get("y", "0"))
        line, points = row + 1, offset / _EMU_PER_POINT
        # An image that is dragged into place often reaches a little into the row above.
        while line < _LAST_LINE:
            height = self._heights.get(line, self._default_height)
            if points <= height / 2:
                break
            line, points = line + 1, points - height
        return line, column + 1

    def merged_lines(self, line: int, column: int) -> range:
        """Return the rows that a cell covers: several, if it is merged vertically."""
        left, top, right, bottom = self._merged.T
        covers = (left <= column) & (column <= right) & (top <= line) & (line <= bottom)
        if covers.any():
            return range(top[covers][0], bottom[covers][0] + 1)
        return range(line, line + 1)


def _linked_parts(archive: zipfile.ZipFile, part: str, kind: str) -> dict[Any, str]:
    """Map ids to paths, for the parts of this kind that a part of the workbook refers to."""
    from openpyxl.packaging.relationship import get_dependents, get_rels_path

    if (links := get_rels_path(part)) not in archive.namelist():
        return {}
    return {
        link.Id: link.target
        for link in get_dependents(archive, links)
        if link.Type.endswith(kind) and link.TargetMode != "External"
    }


def workbook_records(
    file: IO[bytes], name: str, sheet: str | None, headers: Headers
) -> Iterator[Record | DataWarning]:
    """Yield the records of the named sheet, or of the likeliest one if `sheet` is None."""
    try:
        archive = zipfile.ZipFile(file)
        entries = archive.infolist()
        stored = sum(entry.compress_size for entry in entries)
        check_expansion(name, stored, sum(entry.file_size for entry in entries))
        with closing(_open_workbook(file, formulas=True)) as book:
            chosen, others = _choose_sheet(book, name, sheet, headers)
            if others:
                yield DataWarning(
                    1,
                    f"Only the sheet {excerpt(chosen.title)} is read. The workbook also has "
                    f"{some_of(map(excerpt, others))}: add one as a source, as FILE.xlsx#SHEET.",
                )
            rows = _sheet_rows(file, chosen)
            start = list(itertools.islice(rows, HEADER_SEARCH_ROWS))
            width = max((len(cells) for _, cells in start), default=0)
            header = find_header([c + [""] * (width - len(c)) for _, c in start], headers)
            number = header.number if header else 0
            hint = "Give each column a name."
            records = table_records(itertools.chain(start, rows), number, name, hint)
            yield from with_pasted_images(records, archive, chosen._worksheet_path)
    except ErnieKitError:
        raise
    except Exception as error:  # The library lets its XML and zip errors through as they are.
        raise DataError(
            f"{name} is an archive, but no readable .xlsx workbook ({str(error)[:200]}). "
            "Unpack it, or save it again as .xlsx or CSV UTF-8."
        ) from None


def _open_workbook(file: IO[bytes], *, formulas: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about styles and extensions, not data.
        book = openpyxl.load_workbook(
            file, read_only=True, data_only=not formulas, keep_links=False
        )
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs write too small a size, which would hide rows.
    return book


def _choose_sheet(
    book: Any, name: str, wanted: str | None, headers: Headers
) -> tuple[Any, list[str]]:
    """Return the `wanted` sheet, or else the first with data and the titles of the others with any.

    Visible sheets win over hidden ones, and then a sheet with a known header over a cover sheet.
    """
    if wanted:
        for sheet in book.worksheets:
            if sheet.title.strip().lower() == wanted.strip().lower():
                return sheet, []
        titles = some_of(excerpt(sheet.title) for sheet in book.worksheets)
        raise DataError(f"{name} has no sheet {excerpt(wanted)}. Name one of {titles}.")
    ranks = {}
    for sheet in book.worksheets:
        rows = ([str(cell) for cell in row if cell is not None] for row in sheet.values)
        if start := list(itertools.islice(filter(None, rows), HEADER_SEARCH_ROWS)):
            has_header = any(map(headers.strength, start))
            ranks[sheet] = sheet.sheet_state != "visible", not has_header
    first, *others = sorted(ranks, key=ranks.__getitem__) or book.worksheets[:1]
    return first, [sheet.title for sheet in others]


def _sheet_rows(file: IO[bytes], sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """Yield each row's number and cells, with formulas' results and merged cells filled in."""
    merged = _merged_cells(sheet)
    calculated = _calculated_rows(file, sheet.title)
    spanning = {}
    for line, cells in enumerate(sheet.iter_rows(), 1):
        if any(cell.data_type == "f" for cell in cells):
            results = next(row for number, row in calculated if number == line)
            texts = [
                _cell_text(result, is_formula=cell.data_type == "f")
                for cell, result in zip(cells, results)
            ]
        else:
            texts = [_cell_text(cell, is_formula=False) for cell in cells]
        # A cell that is merged over several rows belongs to each of them.
        for column, last in merged.get(line, ()):
            spanning[column] = last, texts[column] if column < len(texts) else ""
        spanning = {column: span for column, span in spanning.items() if span[0] >= line}
        if any(texts):
            for column, (_, text) in spanning.items():
                texts += [""] * (column + 1 - len(texts))
                texts[column] = text
        yield line, texts


def _calculated_rows(file: IO[bytes], title: str) -> Iterator[tuple[int, Any]]:
    """Yield the rows with formulas' results. The workbook is opened again only when they are read.

    openpyxl gives either formulas or their results, and a missing result as an empty cell.
    """
    yield from enumerate(_open_workbook(file, formulas=False)[title].iter_rows(), 1)


def _merged_cells(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Map a row to the (column, last row) of each merged cell that starts in it.

    In read-only mode openpyxl reports no merged cells, so this searches the XML.
    """
    from openpyxl.utils import range_boundaries

    ranges, tail = set(), b""
    with sheet._get_source() as source:
        while block := source.read(1 << 20):
            ranges.update(_MERGED_CELLS.findall(tail + block))
            tail = block[-64:]
    merged: dict[int, list[tuple[int, int]]] = {}
    for left, top, _, bottom in (range_boundaries(cells.decode()) for cells in ranges):
        merged.setdefault(top, []).append((left - 1, bottom))
    return merged


def _cell_text(cell: Any, *, is_formula: bool) -> Any:
    """Return a cell as text, or `Unreadable` if it holds an error or an uncalculated formula."""
    value = cell.value
    if value is None:
        return _NOT_CALCULATED if is_formula and cell.data_type != "str" else ""
    if cell.data_type == "e":
        return Unreadable(f"is the error {value}. Fix the cell.")
    if isinstance(value, str):
        unescaped = _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value)
        return unescaped.replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _format_number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(value) if isinstance(value, datetime.timedelta) else value.isoformat()


def _format_number(value: float, style: str) -> str:
    """Format a number with Excel's 15 digits. Only percent and zero-padded styles are applied."""
    if percent := re.match(r"[#,]*0(?:\.(0+))?\\?( ?)%", style):
        return f"{value * 100:.{len(percent[1] or '')}f}{percent[2]}%"
    if value != int(value):
        return f"{value:.15g}"
    digits = str(value if isinstance(value, int) else int(Decimal(f"{value:.15g}")))
    return digits.zfill(len(style)) if re.fullmatch("0+", style) else digits
