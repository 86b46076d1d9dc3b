"""Packs to arrays. A pack is a forest of token sequences, laid out depth first.

Two samples  s p q A E  and  s p r B E  that share `s p`, and one position of padding:

    input_ids     s  p  q  A  E  r  B  E  _
    position_ids  0  1  2  3  4  2  3  4  0
    labels        -  -  A  E  -  B  E  -  -
    visible_until 8  8  5  5  5  8  8  8  9     key j is seen by queries j <= i < visible_until[j]
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.data.batches.placing import Placed, placed
from erniekit.data.batches.plan import Entries
from erniekit.data.index.dataset import Dataset
from erniekit.data.index.tables import Index
from erniekit.data.pictures.stamps import Sighting, revealed

IGNORE = -100


class Forest(NamedTuple):
    """Arrays of shape [packs, max_seq_len]."""

    input_ids: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    visible_until: NDArray[np.int32]
    #: The piece's number in this batch. Like `sides`, it is -1 where there is no label.
    piece_ids: NDArray[np.int64]
    sides: NDArray[np.int64]
    #: Their places count through the packs.
    pictures: Sequence[Placed] = ()
    #: [3, packs, max_seq_len], where pictures make a token's positions other than its depth.
    spatial_ids: NDArray[np.int64] | None = None


class Strand(NamedTuple):
    """A branch at its place in a pack."""

    #: With stamps, where it has pictures.
    tokens: NDArray[Any]
    labels: NDArray[np.int64]
    #: Leading positions that it has in common with the strand before it.
    shared: int
    side: int
    sightings: Sequence[Sighting]


def lay_out(dataset: Dataset, packs: Sequence[Entries], rows: int) -> Forest:
    """Rows beyond the given packs are padding, which is untrained and sees only itself."""
    return forest_of(dataset, [[strands_of(dataset, e) for e in pack] for pack in packs], rows)


def strands_of(dataset: Dataset, entry: Any) -> list[Strand]:
    """Of one piece."""
    index, gallery = dataset.sources[entry["source"]].index, dataset.recipe.maker.gallery
    sample = entry["sample"] - dataset.first_ids[entry["source"]]
    branches = index.branches[entry["first_branch"] :][: entry["branch_count"]]
    return [
        Strand(
            *branch_arrays(index, branch),
            int(branch["shared"] if number else entry["shared"]),
            branch["side"],
            index.sightings(sample, branch, gallery),
        )
        for number, branch in enumerate(branches)
    ]


def forest_of(dataset: Dataset, packs: Sequence[Sequence[list[Strand]]], rows: int) -> Forest:
    """Each pack is a list of pieces."""
    sizes = (sum(len(s.tokens) - s.shared for piece in pack for s in piece) for pack in packs)
    # Only `packing_size` makes longer ones.
    shape = (rows, max([dataset.recipe.settings.max_seq_len, *sizes]))
    gallery = dataset.recipe.maker.gallery
    is_spatial = gallery and gallery.processor.has_three_positions and dataset.has_pictures
    pictures: list[Placed] = []
    forest = Forest(
        np.full(shape, dataset.sources[0].index.manifest["pad_id"], np.int64),
        np.zeros(shape, np.int64),
        np.full(shape, IGNORE, np.int64),
        np.tile(np.arange(1, shape[1] + 1, dtype=np.int32), (rows, 1)),
        np.full(shape, -1, np.int64),
        np.full(shape, -1, np.int64),
        pictures,
        np.zeros((3, *shape), np.int64) if is_spatial else None,
    )
    piece_number = 0
    for row, pieces in enumerate(packs):
        cursor = 0
        path = np.empty(0, np.int64)  # The positions from the root to the last token laid out.
        for piece in pieces:
            for tokens, labels, shared, side, sightings in piece:
                own = np.arange(cursor, cursor + len(tokens) - shared)
                if gallery:
                    tokens, positions = revealed(tokens, sightings)
                    pictures += placed(
                        sightings, slice(shared, len(tokens)), row * shape[1] + cursor
                    )
                    if forest.spatial_ids is not None:
                        forest.spatial_ids[:, row, own] = positions[:, shared:]
                forest.visible_until[row, path[shared:]] = cursor
                path = np.concatenate([path[:shared], own])
                forest.input_ids[row, own] = tokens[shared:]
                forest.position_ids[row, own] = np.arange(shared, len(tokens))
                forest.labels[row, own] = labels[shared:]
                trained = own[labels[shared:] != IGNORE]
                forest.piece_ids[row, trained] = piece_number
                forest.sides[row, trained] = side
                cursor += len(own)
            piece_number += 1
        forest.visible_until[row, path] = cursor
    return forest


def branch_arrays(index: Index, branch: Any) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """A branch's tokens and labels."""
    tokens = index.tokens[branch["first_token"] :][: branch["length"]]
    labels = np.full(len(tokens), IGNORE, np.int64)
    for start, end, stop in index.spans[branch["first_span"] :][: branch["span_count"]].tolist():
        labels[start - 1 : end - 1] = tokens[start:end]
        labels[end - 1] = stop
    return tokens, labels


def dense_mask(visible_until: NDArray[Any]) -> NDArray[np.bool_]:
    """[B, L] to [B, 1, queries, keys], true where the query sees the key."""
    positions = np.arange(visible_until.shape[-1], dtype=np.int32)
    queries = positions[:, None]
    return (positions <= queries) & (queries < visible_until[:, None, None, :])


def depths_under(mask: NDArray[Any]) -> NDArray[np.int64]:
    """How many earlier positions each one sees, from either form of a batch's mask."""
    if mask.dtype == bool:
        return mask[:, 0].sum(-1) - 1
    places = np.arange(mask.shape[2])
    return places - np.array(
        [np.sort(ends).searchsorted(places, "right") for ends in mask[:, 0, :, 0]]
    )
