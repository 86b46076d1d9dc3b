"""A run of records as rows of the index's tables: what one worker makes at a time."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from erniekit.data.files.record import Record
from erniekit.data.index.tables import TABLES
from erniekit.data.samples.recipe import Recipe
from erniekit.data.samples.sample import Sample, TooLong
from erniekit.data.text.vocabulary import ID_BYTES
from erniekit.errors import DataError


@dataclass
class Chunk:
    """Index tables for a run of records. Their `first_*` columns count from the chunk's start."""

    tables: dict[str, NDArray[Any]] = field(default_factory=dict)
    #: Line, reason and message.
    rejects: list[tuple[int, str, str]] = field(default_factory=list)
    unused_fields: Counter[str] = field(default_factory=Counter)
    records: int = 0


def process(recipe: Recipe, records: list[Record], file_number: int, row_format: str) -> Chunk:
    chunk, tables = Chunk(records=len(records)), _Tables(file_number)
    limit = f"max_seq_len ({recipe.settings.max_seq_len})"
    for record in records:
        try:
            sample = recipe.sample(record, row_format, chunk.unused_fields)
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
    recipe.maker.encoder.forget()
    chunk.tables = tables.arrays()
    return chunk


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
