"""Read records from JSON Lines, a JSON array, or indented objects one after another."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO

from erniekit.data.sources.records import MAX_RECORD_CHARS, TOO_DEEP, TOO_LARGE, DataWarning, Record
from erniekit.errors import DataError

_BLOCK_CHARS = 1 << 16
_EXCHANGE_KEYS = {"system", "prompt", "response", "weight", "chosen", "rejected"}
#: A longer list is a data set that was saved without line breaks.
_MAX_CONVERSATION_CHARS = 1 << 20
_MAX_EXCHANGES = 30
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_OUTSIDE_STRINGS, _INSIDE_A_STRING = re.compile(r'["\[\]{}]'), re.compile(r'"|\\.?', re.DOTALL)


def json_records(
    text: IO[str], name: str, *, is_named_jsonl: bool
) -> Iterator[Record | DataWarning]:
    """Detect the file's layout from its first two lines, and return its records."""
    filled = filter(str.strip, iter(lambda: text.readline(MAX_RECORD_CHARS), ""))
    first = next(filled, "").strip()
    second = next(filled, "").lstrip()
    is_a_list = first.startswith("[") and first.endswith("]")
    # A list on each line is a row on each line.
    are_lists = is_a_list and second.startswith("[")
    text.seek(0)
    if is_a_list and not second and _is_a_conversation(first, is_named_jsonl):
        warning = "The file's only line is read as one conversation. For rows, give each a line."
        return itertools.chain([DataWarning(1, warning)], _json_lines(text))
    if (first.startswith("[") and not are_lists) or first == "{":
        return _ValueReader(text, name).records(in_array=first[0] == "[")
    return _json_lines(text)


def _is_a_conversation(line: str, is_named_jsonl: bool) -> bool:
    """Whether a file's only line is one conversation, and not an array of rows.

    A list of messages, or of Qianfan's exchanges, looks like such an array.
    """
    items = None
    with contextlib.suppress(ValueError, RecursionError):
        items = json.loads(line) if len(line) < _MAX_CONVERSATION_CHARS else None
    if not items or not all(isinstance(item, dict) for item in items):
        return False
    if all({"role", "from"} & item.keys() and {"content", "value"} & item.keys() for item in items):
        return True
    if not all("prompt" in item and item.keys() <= _EXCHANGE_KEYS for item in items):
        return False
    if all(isinstance(item.get("response"), list) for item in items):  # Only Qianfan wraps them.
        return True
    has_answers = all("response" in item for item in items[:-1])
    return is_named_jsonl and has_answers and 1 < len(items) <= _MAX_EXCHANGES


def _json_lines(text: IO[str]) -> Iterator[Record | DataWarning]:
    """Yield each line unparsed, since the indexing workers parse it."""
    for number in itertools.count(1):
        line = text.readline(MAX_RECORD_CHARS + 1)
        if not line:
            return
        if len(line) > MAX_RECORD_CHARS:
            while line and not line.endswith("\n"):
                line = text.readline(MAX_RECORD_CHARS)
            yield Record(number, fault=TOO_LARGE)
        elif re.fullmatch(r"```\w*\s*", line):
            yield DataWarning(number, "The line is a Markdown code fence, so it is ignored.")
        # `cat` leaves byte-order marks midway, and rows cut out of an array keep their commas.
        elif line := line.lstrip("\ufeff").strip().removesuffix(","):
            yield Record(number, json_text=line)


class _ValueReader:
    """An incremental reader of an array's items, or of indented objects one after another."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._position, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    def records(self, *, in_array: bool) -> Iterator[Record]:
        is_inside = False
        while True:
            self._advance(_BETWEEN_VALUES.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position == len(self._buffer):
                if self._read_more():
                    continue
                if is_inside:
                    raise self._cut_short()
                return
            if in_array and self._buffer[self._position] == ("]" if is_inside else "["):
                is_inside = not is_inside
                self._advance(self._position + 1)
            else:
                yield self._read_record()

    def _read_record(self) -> Record:
        """Read the next value, extending the buffer until it is complete or over the limit."""
        line = self._line
        while True:
            try:
                end = self._decoder.raw_decode(self._buffer, self._position)[1]
                break
            except RecursionError:
                return self._skip_value(TOO_DEEP)
            except ValueError as error:
                is_over = len(self._buffer) - self._position > MAX_RECORD_CHARS
                if not is_over and self._read_more():
                    continue
                cause, at = getattr(error, "msg", str(error)), getattr(error, "pos", 0)
                if is_over and (cause.startswith("Unterminated") or at > len(self._buffer) - 16):
                    return self._skip_value(TOO_LARGE)
                where = line + self._buffer.count("\n", self._position, at)
                raise DataError(
                    f"{self._name}:{where}: The JSON breaks off here ({cause}), so no later row "
                    f"can be read. Fix the row that starts on line {line}, or save the file as "
                    "JSON Lines."
                ) from None
        start = self._position
        self._advance(end)
        if end - start > MAX_RECORD_CHARS:
            return Record(line, fault=TOO_LARGE)
        return Record(line, None, self._buffer[start:end])

    def _skip_value(self, fault: str) -> Record:
        """Skip a value by its brackets and quotes, and return a faulty record in its place."""
        line, depth, in_string = self._line, 0, False
        while True:
            pattern = _INSIDE_A_STRING if in_string else _OUTSIDE_STRINGS
            mark = pattern.search(self._buffer, self._position)
            if mark is None or mark[0] == "\\":  # An escape may be cut by the buffer's end.
                self._advance(mark.start() if mark else len(self._buffer))
                if not self._read_more():
                    raise self._cut_short()
                continue
            self._advance(mark.end())
            if mark[0] == '"':
                in_string = not in_string
            elif not in_string:
                depth += 1 if mark[0] in "[{" else -1
            if not depth and not in_string:
                return Record(line, fault=fault)

    def _read_more(self) -> bool:
        more = self._text.read(max(_BLOCK_CHARS, len(self._buffer) - self._position))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._position, to)
        self._position = to

    def _cut_short(self) -> DataError:
        return DataError(
            f"{self._name}:{self._line}: The array is never closed. Is the file cut short?"
        )
