"""Images that float over a worksheet's cells.

An image belongs to the row under its top edge, or to the next if that edge is in the lower half.
Over a merged cell, it belongs to all of that cell's rows.
"""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from erniekit.data.files.record import Cells, Record, Remark

#: The field in which a row gets them.
PASTED_IMAGES = "pasted_images"
_EMU_PER_POINT, _USUAL_HEIGHT = 12_700, 15.0
_HEIGHTS = re.compile(rb'<(?:\w+:)?row\b[^>]*?\br="(\d+)"[^>]*?\bht="([\d.]+)"')
_DEFAULT_HEIGHT = re.compile(rb'\bdefaultRowHeight="([\d.]+)"')
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell\b[^>]*?\bref="([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})"')
_LAST_LINE = 1 << 20
_EMBED = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}embed"


def with_pasted_images(
    records: Iterator[Record | Remark], archive: zipfile.ZipFile, sheet_path: str
) -> Iterator[Record | Remark]:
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
        yield Remark(line, "A picture is pasted here, beside no row of data, so it is not read.")


def _images_by_lines(
    archive: zipfile.ZipFile, sheet_path: str
) -> dict[range, list[tuple[int, str]]]:
    """The column of each, and its file in the archive."""
    from openpyxl.xml.functions import fromstring

    found: dict[range, list[tuple[int, str]]] = defaultdict(list)
    for drawing in _linked(archive, sheet_path, "/drawing").values():
        if not (files := _linked(archive, drawing, "/image")):
            continue
        layout = _SheetLayout(archive.read(sheet_path))
        for anchor in fromstring(archive.read(drawing)):
            line, column = layout.cell_under(anchor)
            for image in anchor.iterfind(".//{*}blip"):
                if path := files.get(image.get(_EMBED)):
                    found[layout.lines_of(line, column)].append((column, path))
    return found


class _SheetLayout:
    """The heights of a sheet's rows in points, and its merged cells."""

    def __init__(self, sheet: bytes) -> None:
        from openpyxl.utils import range_boundaries

        self._heights = {int(line): float(height) for line, height in _HEIGHTS.findall(sheet)}
        stated = _DEFAULT_HEIGHT.search(sheet)
        self._default_height = (float(stated[1]) if stated else 0) or _USUAL_HEIGHT
        merged = [range_boundaries(cells.decode()) for cells in _MERGED.findall(sheet)]
        self._merged = np.array(merged, np.int64).reshape(-1, 4)

    def cell_under(self, anchor: Any) -> tuple[int, int]:
        """The line and column, counted from 1."""
        row, offset, column = (
            int(anchor.findtext(f".//{{*}}from/{{*}}{name}", "0"))
            for name in ("row", "rowOff", "col")
        )
        if (position := anchor.find("{*}pos")) is not None:  # Counted from the sheet's corner.
            offset = int(position.get("y", "0"))
        line, points = row + 1, offset / _EMU_PER_POINT
        # One that is dragged into place often reaches a little into the row above.
        while line < _LAST_LINE:
            height = self._heights.get(line, self._default_height)
            if points <= height / 2:
                break
            line, points = line + 1, points - height
        return line, column + 1

    def lines_of(self, line: int, column: int) -> range:
        """Several, where the cell is merged with those below or above it."""
        left, top, right, bottom = self._merged.T
        covers = (left <= column) & (column <= right) & (top <= line) & (line <= bottom)
        if covers.any():
            return range(top[covers][0], bottom[covers][0] + 1)
        return range(line, line + 1)


def _linked(archive: zipfile.ZipFile, part: str, kind: str) -> dict[Any, str]:
    """By their ids, the parts of this kind that a part of the workbook refers to."""
    from openpyxl.packaging.relationship import get_dependents, get_rels_path

    if (links := get_rels_path(part)) not in archive.namelist():
        return {}
    return {
        link.Id: link.target
        for link in get_dependents(archive, links)
        if link.Type.endswith(kind) and link.TargetMode != "External"
    }
