"""Everything but the data that decides a sample, and its use on a chunk of records."""

import inspect
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from erniekit.config import DataArguments
from erniekit.data import formats
from erniekit.data.index import TABLES
from erniekit.data.record import Record
from erniekit.data.sample import Sample, TooLong
from erniekit.data.sampling import Parsed, SampleMaker
from erniekit.data.vocabulary import ID_BYTES
from erniekit.errors import ConfigError, DataError
from erniekit.files import file_digest, json_digest

#: Raise this when the same record and settings come to give another sample.
RECIPE_VERSION = 1
_SAMPLE_SETTINGS = ("max_seq_len", "too_long", "train_turns", "columns", "encoding")


@dataclass
class Chunk:
    """Index tables for a run of records. Their `first_*` columns count from the chunk's start."""

    tables: dict[str, NDArray[Any]] = field(default_factory=dict)
    #: Line, reason and message.
    rejects: list[tuple[int, str, str]] = field(default_factory=list)
    unused_fields: Counter[str] = field(default_factory=Counter)
    records: int = 0


@dataclass(frozen=True)
class Recipe:
    settings: DataArguments
    maker: SampleMaker
    parse: Callable[[Any], Parsed | None]
    parser_fingerprint: str
    #: False for a user's parser, of which we cannot tell which fields it uses.
    knows_fields: bool

    def ingredients(self) -> dict[str, Any]:
        template = self.maker.template
        return {
            "recipe version": RECIPE_VERSION,
            "tokenizer": self.maker.tokenizer.fingerprint,
            "chat template": template and template.fingerprint,
            "reader": self.parser_fingerprint,
            **{name: getattr(self.settings, name) for name in _SAMPLE_SETTINGS},
        }

    def is_header(self, names: Any) -> bool:
        ours = {theirs.lower(): ours for ours, theirs in self.settings.columns}
        return formats.is_header(ours.get(name.lower(), name) for name in names)

    def process(self, records: list[Record], file_number: int, row_format: str) -> Chunk:
        chunk, tables = Chunk(records=len(records)), _Tables(file_number)
        limit = f"max_seq_len ({self.settings.max_seq_len})"
        for record in records:
            try:
                parsed = self._parse(record, row_format, chunk.unused_fields)
                sample = parsed and self.maker.make(parsed)
            except DataError as error:
                chunk.rejects.append((record.line, "faulty", str(error)))
            except TooLong as needed:
                message = (
                    f"Longer than {limit}: it needs at least {needed} tokens. "
                    "Raise that, shorten the row, or change too_long."
                )
                chunk.rejects.append((record.line, "too_long", message))
            else:
                if not sample:
                    chunk.rejects.append((record.line, "untrained", "Nothing in it is trained."))
                    continue
                tables.add(sample, record.line)
                if sample.trimmed:
                    chunk.rejects.append((record.line, "trimmed", f"Turns cut to fit {limit}."))
        self.maker.encoder.forget()
        chunk.tables = tables.arrays()
        return chunk

    def _parse(self, record: Record, row_format: str, unused: Counter[str]) -> Parsed | None:
        value = record.load()
        if self.settings.columns:
            value = formats.with_columns(value, self.settings.columns)
        if not self.knows_fields:
            try:
                return self.parse(value)
            except (DataError, ConfigError):
                raise
            except Exception as error:
                raise DataError(
                    f"Your reader's parse raised {type(error).__name__}: {str(error)[:200]}. "
                    "Mend the row or the reader."
                ) from None
        if row_format != "auto":
            value = formats.only_format(value, row_format)
        if isinstance(value, dict) and not formats.KNOWN_FIELDS.issuperset(value):
            unused.update(formats.fields_of(value).keys() - formats.KNOWN_FIELDS)
        try:
            return self.parse(value)
        except formats.UnknownFields:
            formats.check_columns(record.load(), self.settings.columns)
            raise


class _Tables:
    def __init__(self, file_number: int) -> None:
        self._file_number = file_number
        self._rows: dict[str, list[Any]] = {name: [] for name in TABLES}
        self._token_count = 0

    def add(self, sample: Sample, line: int) -> None:
        tokens, spans, branches, pieces, samples = self._rows.values()
        first_piece, digest = len(pieces), 0
        for piece in sample.pieces:
            start = (len(branches), self._token_count, len(piece))
            unshared_size = saved = 0
            trained = [0, 0]
            for branch in piece:
                length = len(branch.ids) // ID_BYTES
                row = (self._token_count, len(spans), length, len(branch.spans))
                branches.append((*row, branch.shared, branch.side))
                tokens.append(branch.ids)
                spans += branch.spans
                self._token_count += length
                unshared_size += length
                saved += branch.shared
                trained[branch.side] += sum(end - start + 1 for start, end, _ in branch.spans)
                digest = xxh3_64_intdigest(branch.ids, digest ^ branch.spans[0].start)
            prefix = min(branch.spans[0].start - 1 for branch in piece)
            prefix = min([prefix, *(branch.shared for branch in piece[1:])])
            pieces.append(
                (*start, unshared_size - saved, unshared_size, prefix, sum(trained), trained[0])
            )
        first = sample.pieces[0][0]
        has_prompt = first.spans[0].start > 1
        prompt = first.ids[: first.spans[0].start * ID_BYTES]
        prompt_digest = xxh3_64_intdigest(prompt) if has_prompt else digest
        samples.append(
            (first_piece, line, digest, prompt_digest, len(sample.pieces), self._file_number)
        )

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {
            name: np.frombuffer(b"".join(rows), TABLES[name])
            if name == "tokens"
            else np.array(rows, TABLES[name])
            for name, rows in self._rows.items()
        }


def code_fingerprint(classes: list[type]) -> str:
    """Changes when a user edits one of these classes, or anything else in its file."""
    parts: list[Any] = []
    for own in classes:
        for name, member in vars(own).items():
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function):
                file = Path(function.__code__.co_filename)
                captured = [_steady(cell.cell_contents) for cell in function.__closure__ or ()]
                parts += [file.is_file() and file_digest(file), _code_parts(function.__code__)]
                parts += captured
            elif not name.startswith("__"):
                parts.append([name, _steady(member)])
    return json_digest(parts)


def _steady(value: object) -> str:
    """A description that is the same in every process."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(repr, value)))
    return "" if isinstance(value, type) else re.sub(r" at 0x\w+", "", repr(value))


def _code_parts(code: CodeType) -> list[Any]:
    """Tells apart two functions of one file, and those typed into a notebook, which has none."""
    constants = [_code_parts(c) if isinstance(c, CodeType) else _steady(c) for c in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]
