"""Images that float over a worksheet's cells. Each belongs to the row in which it mostly begins."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from erniekit.data.files.record import Cells, Record, Remark

#: The field in which a row gets them.
PASTED_IMAGES = "pasted_images"
_EMU_PER_POINT, _USUAL_HEIGHT = 12_700, 15.0
_HEIGHTS = re.compile(rb'<(?:\w+:)?row\b[^>]*?\br="(\d+)"[^>]*?\bht="([\d.]+)"')
_EMBED = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}embed"


def with_pasted_images(
    records: Iterator[Record | Remark], archive: zipfile.ZipFile, sheet_path: str
) -> Iterator[Record | Remark]:
    by_line = _images_by_line(archive, sheet_path)
    for record in records:
        if (
            isinstance(record, Record)
            and isinstance(record.value, Cells)
            and record.line in by_line
        ):
            images = sorted(by_line.pop(record.line))
            record.value[PASTED_IMAGES] = [archive.read(path) for _, path in images]
        yield record
    for line in by_line:
        yield Remark(line, "A picture is pasted here, beside no row of data, so it is not read.")


def _images_by_line(archive: zipfile.ZipFile, sheet_path: str) -> dict[int, list[tuple[int, str]]]:
    """The column of each, and its file in the archive."""
    from openpyxl.xml.functions import fromstring

    found: dict[int, list[tuple[int, str]]] = defaultdict(list)
    for drawing in _linked(archive, sheet_path, "/drawing").values():
        if not (files := _linked(archive, drawing, "/image")):
            continue
        heights = {int(n): float(size) for n, size in _HEIGHTS.findall(archive.read(sheet_path))}
        for anchor in fromstring(archive.read(drawing)):
            row, offset, column = (
                int(anchor.findtext(f".//{{*}}from/{{*}}{name}", "0"))
                for name in ("row", "rowOff", "col")
            )
            line = row + 1
            # One that is dragged into place often reaches a little into the row above.
            line += offset / _EMU_PER_POINT > heights.get(line, _USUAL_HEIGHT) / 2
            for image in anchor.iterfind(".//{*}blip"):
                if path := files.get(image.get(_EMBED)):
                    found[line].append((column, path))
    return found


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
