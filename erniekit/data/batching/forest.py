"""Lay packs out as arrays. A pack is a forest: prefix trees of token sequences, depth first.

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

from erniekit.data.images.placeholders import ImageSpan, PlacedImage, place_images, to_model_tokens

#: The label of a position that is not trained.
IGNORE_INDEX = -100


class Forest(NamedTuple):
    """A batch of packs as arrays of shape [packs, max_seq_len]."""

    input_ids: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    visible_until: NDArray[np.int32]
    #: The piece's number in this batch. Like `sides`, it is -1 where there is no label.
    piece_ids: NDArray[np.int64]
    sides: NDArray[np.int64]
    #: The images, whose `places` count through all packs.
    images: Sequence[PlacedImage] = ()
    #: [3, packs, max_seq_len], where images make a token's positions other than its depth.
    spatial_ids: NDArray[np.int64] | None = None


class PlacedSequence(NamedTuple):
    """A branch at its place in a pack."""

    #: Its images are hash tokens here.
    tokens: NDArray[Any]
    labels: NDArray[np.int64]
    #: Leading positions that it has in common with the sequence before it.
    shared: int = 0
    #: 0 for a chosen or desirable answer, and 1 for a rejected or undesirable one.
    side: int = 0
    image_spans: Sequence[ImageSpan] = ()


#: A pack is a list of pieces, and a piece is the sequences that belong together, as DPO's two do.
Pack = Sequence[Sequence[PlacedSequence]]


class PackFormat(NamedTuple):
    """What is the same for all packs of a model."""

    max_seq_len: int
    pad_id: int
    #: Whether a position is a time, a row and a column (M-RoPE), as some vision models have it.
    uses_mrope: bool = False


def build_forest(packs: Sequence[Pack], pack_format: PackFormat, batch_size: int) -> Forest:
    """Lay the packs out. Further rows up to `batch_size` are padding, which sees only itself."""
    sizes = (sum(len(s.tokens) - s.shared for piece in pack for s in piece) for pack in packs)
    # Only `packing_size` makes packs that are longer than max_seq_len.
    shape = (batch_size, max([pack_format.max_seq_len, *sizes]))
    images: list[PlacedImage] = []
    forest = Forest(
        input_ids=np.full(shape, pack_format.pad_id, np.int64),
        position_ids=np.zeros(shape, np.int64),
        labels=np.full(shape, IGNORE_INDEX, np.int64),
        visible_until=np.tile(np.arange(1, shape[1] + 1, dtype=np.int32), (batch_size, 1)),
        piece_ids=np.full(shape, -1, np.int64),
        sides=np.full(shape, -1, np.int64),
        images=images,
        spatial_ids=np.zeros((3, *shape), np.int64) if pack_format.uses_mrope else None,
    )
    piece_number = 0
    for row, pieces in enumerate(packs):
        cursor = 0
        path = np.empty(0, np.int64)  # The positions from the root to the last token laid out.
        for piece in pieces:
            for tokens, labels, shared, side, image_spans in piece:
                places = np.arange(cursor, cursor + len(tokens) - shared)
                if image_spans or pack_format.uses_mrope:
                    tokens, positions = to_model_tokens(tokens, image_spans)
                    images += place_images(
                        image_spans, slice(shared, len(tokens)), row * shape[1] + cursor
                    )
                    if forest.spatial_ids is not None:
                        forest.spatial_ids[:, row, places] = positions[:, shared:]
                forest.visible_until[row, path[shared:]] = cursor
                path = np.concatenate([path[:shared], places])
                forest.input_ids[row, places] = tokens[shared:]
                forest.position_ids[row, places] = np.arange(shared, len(tokens))
                forest.labels[row, places] = labels[shared:]
                trained = places[labels[shared:] != IGNORE_INDEX]
                forest.piece_ids[row, trained] = piece_number
                forest.sides[row, trained] = side
                cursor += len(places)
            piece_number += 1
        forest.visible_until[row, path] = cursor
    return forest


def dense_mask(visible_until: NDArray[Any]) -> NDArray[np.bool_]:
    """Expand `visible_until` [B, L] to a mask [B, 1, queries, keys], true where a key is seen."""
    positions = np.arange(visible_until.shape[-1], dtype=np.int32)
    queries = positions[:, None]
    return (positions <= queries) & (queries < visible_until[:, None, None, :])


def depths_from_mask(mask: NDArray[Any]) -> NDArray[np.int64]:
    """Count the earlier positions that each position sees, from either form of a batch's mask."""
    if mask.dtype == bool:
        return mask[:, 0].sum(-1) - 1
    places = np.arange(mask.shape[2])
    return places - np.array(
        [np.sort(ends).searchsorted(places, "right") for ends in mask[:, 0, :, 0]]
    )


class FlatBatch(NamedTuple):
    """A batch as a model computes it: one run of positions, without the packs' padding."""

    ids: NDArray[np.int64]
    #: Each token's depth in its own sample, or [3, tokens] with its time, row and column.
    positions: NDArray[np.int64]
    visible_until: NDArray[np.int64]
    #: The length of each pack. No position sees another pack's.
    sizes: list[int]
    #: The positions whose results are wanted, and the label of each.
    scored: NDArray[np.int64]
    labels: NDArray[np.int64]
    #: Whether the batch had no label, so that its scored positions are dummies.
    is_padding: bool = False
    images: Sequence[PlacedImage] = ()

    @classmethod
    def from_sequence(cls, ids: NDArray[np.int64], depth: int = 0) -> "FlatBatch":
        """Score all of one sequence. Each label is the next token, and the last is the first."""
        places = np.arange(len(ids))
        until = np.full(len(ids), len(ids))
        return cls(ids, depth + places, until, [len(ids)], places, np.roll(ids, -1))

    def multiplicities(self) -> NDArray[np.int64]:
        """Count for each position the sequences that pass through it before their last label."""

        def in_subtrees(marks: NDArray[Any]) -> NDArray[np.int64]:
            before = np.append(0, np.cumsum(marks))
            return before[self.visible_until] - before[:-1]

        is_labelled = np.zeros(len(self.ids), bool)
        is_labelled[self.scored] = not self.is_padding
        return in_subtrees(is_labelled & (in_subtrees(is_labelled) == 1))


def flatten(forest: Forest) -> FlatBatch:
    """Join a forest's packs into one run of positions, each cut after its last label."""
    trained = forest.labels != IGNORE_INDEX
    is_padding = not trained.any()
    # Other ranks wait for this one's gradients, so even padding must touch each weight. It gets
    # two positions, because flash attention libraries take a single one for decoding.
    if is_padding:
        trained[0, :2] = True
    # Nothing after a pack's last label can matter.
    needed = np.logical_or.accumulate(trained[:, ::-1], axis=1)[:, ::-1]
    sizes = needed.sum(axis=1, keepdims=True)
    until = np.minimum(forest.visible_until, sizes) + np.cumsum(sizes, axis=0) - sizes
    positions = forest.position_ids if forest.spatial_ids is None else forest.spatial_ids
    moved = np.cumsum(needed) - 1
    return FlatBatch(
        ids=forest.input_ids[needed],
        positions=positions[..., needed],
        visible_until=until[needed],
        sizes=sizes[sizes > 0].tolist(),
        scored=np.flatnonzero(trained[needed]),
        labels=np.maximum(forest.labels[trained], 0),
        is_padding=is_padding,
        images=[image._replace(places=moved[image.places]) for image in forest.images],
    )
