"""A run of records as rows of the index's tables: what one worker makes at a time."""

import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from erniekit.data.files.record import Record, Remark
from erniekit.data.index import opened_files
from erniekit.data.index.tables import TABLES
from erniekit.data.index.usual import Usual, of_rows
from erniekit.data.pictures.picture import Picture
from erniekit.data.pictures.watching import Entry
from erniekit.data.rows.conversation import conversations_in
from erniekit.data.samples.recipe import Recipe
from erniekit.data.samples.sample import Sample, TooLong
from erniekit.data.samples.sampling import Parsed
from erniekit.data.text.vocabulary import ID_BYTES
from erniekit.errors import DataError

_UNTRAINED = "untrained", "Nothing in it is trained."


@dataclass
class Chunk:
    """Index tables for a run of records. Their `first_*` columns count from the chunk's start."""

    tables: dict[str, NDArray[Any]] = field(default_factory=dict)
    #: Line, reason and message.
    rejects: list[tuple[int, str, str]] = field(default_factory=list)
    #: Line and text.
    remarks: list[tuple[int, str]] = field(default_factory=list)
    unused_fields: Counter[str] = field(default_factory=Counter)
    #: The columns that `columns` names and some record has.
    columns: set[str] = field(default_factory=set)
    records: int = 0
    usual: Usual = field(default_factory=dict)
    watched: list[Entry] = field(default_factory=list)


def process(
    recipe: Recipe, records: list[Record | Remark], file_number: int, row_format: str, folder: Path
) -> Chunk:
    chunk, tables = Chunk(), _Tables(file_number)
    if gallery := recipe.maker.gallery:
        gallery.finder.watched = chunk.watched
    # Each kind of work is done for all rows at once, which keeps its code in the processor's cache.
    with opened_files.recorded_in(chunk.watched) if recipe.own_parser else nullcontext():
        rows = [
            (record.line, row)
            for record in records
            for row in _parse(record, recipe, row_format, folder, chunk)
        ]
    recipe.maker.expect(row for _, row in rows)
    samples = [(line, _sample(row, line, recipe, chunk)) for line, row in rows]
    for line, sample in samples:
        if sample:
            tables.add(sample, line)
    chunk.usual = of_rows(row for (_, row), (_, sample) in zip(rows, samples) if sample)
    for line, row in rows:
        if row.notes.unused or row.notes.remarks:
            chunk.unused_fields.update(row.notes.unused)
            chunk.remarks += [(line, text) for text in dict.fromkeys(row.notes.remarks)]
    chunk.rejects.sort(key=itemgetter(0))
    recipe.maker.encoder.forget()
    chunk.tables = tables.arrays()
    return chunk


def _parse(
    record: Record | Remark, recipe: Recipe, row_format: str, folder: Path, chunk: Chunk
) -> list[Parsed]:
    if isinstance(record, Remark):
        chunk.remarks.append(record)
        return []
    chunk.records += 1
    try:
        if record.repeats_header:
            reject = "header", "It repeats the header."
        elif rows := recipe.parse(record, row_format, chunk.columns, folder):
            return rows
        else:
            reject = _UNTRAINED
    except DataError as error:
        reject = "faulty", str(error)
    chunk.rejects.append((record.line, *reject))
    return []


def _sample(row: Parsed, line: int, recipe: Recipe, chunk: Chunk) -> Sample | None:
    sample, limit = None, recipe.settings.max_seq_len
    try:
        if (sample := recipe.maker.make(row)) and not sample.trimmed:
            return sample
        reject = ("trimmed", f"Turns cut to fit max_seq_len ({limit}).") if sample else _UNTRAINED
    except DataError as error:
        reject = "faulty", str(error)
    except TooLong as needed:
        has_pictures = any(talk.pictures for talk in conversations_in(row))
        reject = (
            "too_long",
            (
                f"Longer than max_seq_len ({limit}): it needs at least {needed} tokens. "
                f"Raise that, {'lower max_pixels, ' * has_pictures}shorten the row, "
                "or change too_long."
            ),
        )
    chunk.rejects.append((line, *reject))
    return sample


class _Tables:
    def __init__(self, file_number: int) -> None:
        self._file_number = file_number
        self._rows: dict[str, list[Any]] = {name: [] for name in TABLES}
        self._token_count = self._byte_count = 0

    def add(self, sample: Sample, line: int) -> None:
        tokens, spans, branches, pieces, samples, *_ = self._rows.values()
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
                for place, view in branch.pictures:
                    self._add_picture(self._token_count + place, view.picture)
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
        if sample.value is not None:
            self._rows["values"].append((first_piece, sample.value))
        first = sample.pieces[0][0]
        has_prompt = first.spans[0].start > 1
        prompt = first.ids[: first.spans[0].start * ID_BYTES]
        prompt_digest = xxh3_64_intdigest(prompt) if has_prompt else digest
        samples.append(
            (first_piece, line, digest, prompt_digest, len(sample.pieces), self._file_number)
        )

    def _add_picture(self, first_token: int, picture: Picture) -> None:
        path, size = os.fsencode(picture.source), (picture.width, picture.height)
        self._rows["pictures"].append(
            (first_token, self._byte_count, picture.digest, picture.pixel_digest, len(path), *size)
        )
        self._rows["paths"].append(path)
        self._byte_count += len(path)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {
            name: np.frombuffer(b"".join(rows), TABLES[name])
            if name in ("tokens", "paths")
            else np.array(rows, TABLES[name])
            for name, rows in self._rows.items()
        }
