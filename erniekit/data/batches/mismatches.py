"""Each row's prompt with another row's answer, on which KTO measures how far a model has drifted.

A row's partner is the one before it in the order of digests, within its source and split. So it
depends on the data alone, and neighbours in a file, which often share a prompt, are no partners.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from erniekit.data.batches.forest import IGNORE, Forest, Strand, forest_of, strands_of
from erniekit.data.batches.stream import Batch
from erniekit.data.index.dataset import Dataset, IndexedSource

_ODD = np.uint64(0x9E3779B97F4A7C15)


def mismatched(batch: Batch) -> Forest:
    """Its prompts share as the batch's do."""
    packs = [[[_strand(batch.dataset, entry)] for entry in pack] for pack in batch.packs]
    return forest_of(batch.dataset, packs, len(batch.forest.labels))


def partner_keys(source: IndexedSource, digests: Any) -> NDArray[np.uint64]:
    """For each of these rows, what its partner adds to the key of its references."""
    known, _ = source.by_digest
    return known[np.searchsorted(known, digests) - 1] * _ODD


def _strand(dataset: Dataset, entry: Any) -> Strand:
    source, own = dataset.sources[entry["source"]], strands_of(dataset, entry)[0]
    index, (digests, samples) = source.index, source.by_digest
    partner = index.samples[samples[np.searchsorted(digests, entry["digest"]) - 1]]
    branch = index.branches[index.pieces[partner["first_piece"]]["first_branch"]]
    start, end, stop = index.spans[branch["first_span"]].tolist()
    length = int(np.argmax(own.labels != IGNORE)) + 1
    answer = np.append(index.tokens[branch["first_token"] :][start:end], np.uint32(stop))
    answer = answer[: dataset.recipe.settings.max_seq_len - length]
    return own._replace(
        tokens=np.concatenate([own.tokens[:length], answer]),
        labels=np.concatenate([np.full(length - 1, IGNORE), answer, [IGNORE]]).astype(np.int64),
        sightings=[one for one in own.sightings if one.start < length],
    )
