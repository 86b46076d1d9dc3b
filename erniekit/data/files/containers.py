"""Records out of containers: JSON Lines, JSON arrays, CSV, Parquet and text, gzipped or not."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from erniekit.data.files.record import MAX_RECORD_CHARS, TOO_DEEP, TOO_LARGE, Record
from erniekit.data.files.sources import data_suffix
from erniekit.data.files.tables import csv_records, parquet_records
from erniekit.errors import DataError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's, with which it starts.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BLOCK_CHARS = 1 << 16
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def read_records(
    file: IO[bytes], path: Path, encoding: str, is_header: Callable[[Iterable[str]], bool]
) -> Iterator[Record]:
    """Stream the records of an open file. Raises only where the rest of it cannot be read."""
    try:
        if _peek(file, 2) == b"\x1f\x8b":
            file = gzip.GzipFile(fileobj=file)  # type: ignore[assignment]
        start = _peek(file, 4)
        if start == b"PAR1":
            yield from parquet_records(file, path)
        elif start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise DataError(f"{path} is a workbook or an archive. Save the sheet as CSV UTF-8.")
        else:
            marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
            # Undecodable bytes become surrogates, which make their own row a fault.
            text = io.TextIOWrapper(file, next(marked, encoding), errors="surrogateescape")
            yield from _text_records(text, path, is_header)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise DataError(f"{path} is damaged or cut short ({error}). Copy it again.") from None


def _peek(file: IO[Any], size: int) -> Any:
    start = file.read(size)
    file.seek(0)
    return start


def _text_records(
    text: IO[str], path: Path, is_header: Callable[[Iterable[str]], bool]
) -> Iterator[Record]:
    start = _peek(text, _BLOCK_CHARS).lstrip()
    looks_like_json = re.match(r'(\[\s*)*\{\s*"', start)
    first_cells = start.partition("\n")[0].split("\t")
    is_table = len(first_cells) > 1 and is_header(first_cells)  # Excel's "Unicode Text" is .txt.
    if (is_table or data_suffix(path) in (".csv", ".tsv")) and not looks_like_json:
        return csv_records(text, path, is_header)
    if data_suffix(path) in (".txt", ".md") and not looks_like_json:
        document = text.read(MAX_RECORD_CHARS + 1)
        too_large = len(document) > MAX_RECORD_CHARS
        return iter([Record(1, fault=TOO_LARGE) if too_large else Record(1, {"text": document})])
    if re.match(r"\[.*\][ \t]*\n\s*\[", start):  # A list of messages on each line.
        return _json_lines(text)
    if re.match(r"\[|\{[ \t]*\n", start):
        return _json_values(text, path, in_array=start[0] == "[")
    return _json_lines(text)


def _json_lines(text: IO[str]) -> Iterator[Record]:
    for number in itertools.count(1):
        line = text.readline(MAX_RECORD_CHARS + 1)
        if not line:
            return
        if len(line) > MAX_RECORD_CHARS:
            while line and not line.endswith("\n"):
                line = text.readline(MAX_RECORD_CHARS)
            yield Record(number, fault=TOO_LARGE)
        # `cat` leaves byte-order marks midway, and rows cut out of an array keep their commas.
        elif line := line.lstrip("\ufeff").strip().removesuffix(","):
            yield Record(number, json_text=line)


def _json_values(text: IO[str], path: Path, in_array: bool) -> Iterator[Record]:
    """The items of an array, or indented objects one after another, each with its first line."""
    decoder = json.JSONDecoder()
    buffer, position, line = "", 0, 1
    closed, opened = not in_array, not in_array

    def read_more() -> bool:
        nonlocal buffer, position
        more = text.read(max(_BLOCK_CHARS, len(buffer) - position))
        buffer, position = buffer[position:] + more, 0
        return bool(more)

    def advance(to: int) -> None:
        nonlocal position, line
        line += buffer.count("\n", position, to)
        position = to

    while True:
        advance(_BETWEEN_VALUES.match(buffer, position).end())  # type: ignore[union-attr]
        if position == len(buffer):
            if read_more():
                continue
            if closed:
                return
            raise DataError(f"{path}:{line}: The array is never closed. Is the file cut short?")
        if buffer[position] == ("]" if opened else "[") and in_array:
            opened, closed = not opened, opened
            advance(position + 1)
            continue
        try:
            end = decoder.raw_decode(buffer, position)[1]
        except RecursionError:
            raise DataError(f"{path}:{line}: {TOO_DEEP}") from None
        except ValueError as error:
            where = line + buffer.count("\n", position, getattr(error, "pos", position))
            if len(buffer) - position <= MAX_RECORD_CHARS and read_more():
                continue
            cause = getattr(error, "msg", error)
            if len(buffer) > MAX_RECORD_CHARS and getattr(error, "pos", 0) > len(buffer) / 2:
                cause = TOO_LARGE
            raise DataError(
                f"{path}:{where}: The JSON breaks off here ({cause}), so no later row can be "
                f"read. Mend the row that starts on line {line}, or save the file as JSON Lines."
            ) from None
        too_large = end - position > MAX_RECORD_CHARS
        yield (
            Record(line, fault=TOO_LARGE) if too_large else Record(line, None, buffer[position:end])
        )
        advance(end)
