"""A batch as a model computes it: one run of positions, without the packs' padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.data.batches.forest import IGNORE, Forest
from erniekit.data.batches.placing import Placed


class Flat(NamedTuple):
    ids: NDArray[np.int64]
    #: Each token's depth in its own sample, or [3, tokens] with its time, row and column.
    positions: NDArray[np.int64]
    visible_until: NDArray[np.int64]
    #: The length of each pack. No position sees another pack's.
    sizes: list[int]
    #: The positions whose results are wanted, and the label of each.
    scored: NDArray[np.int64]
    labels: NDArray[np.int64]
    #: Whether the batch had no label, and its scored positions only stand in.
    is_padding: bool = False
    pictures: Sequence[Placed] = ()

    @classmethod
    def of_sequence(cls, ids: NDArray[np.int64], depth: int = 0) -> "Flat":
        """One sequence, all of it scored. Each label is the next token, and the last the first."""
        places = np.arange(len(ids))
        until = np.full(len(ids), len(ids))
        return cls(ids, depth + places, until, [len(ids)], places, np.roll(ids, -1))

    def multiplicities(self) -> NDArray[np.int64]:
        """For each position, how many sequences pass through it on the way to their last label."""

        def in_subtrees(marks: NDArray[Any]) -> NDArray[np.int64]:
            before = np.append(0, np.cumsum(marks))
            return before[self.visible_until] - before[:-1]

        is_labelled = np.zeros(len(self.ids), bool)
        is_labelled[self.scored] = not self.is_padding
        return in_subtrees(is_labelled & (in_subtrees(is_labelled) == 1))


def flatten(forest: Forest) -> Flat:
    trained = forest.labels != IGNORE
    is_padding = not trained.any()
    # Other ranks wait for this one's gradients, so even padding must touch each weight. It gets
    # two positions, because flash attention libraries take a single one for decoding.
    trained[0, :2] |= is_padding
    # Nothing after a pack's last label can matter.
    needed = np.logical_or.accumulate(trained[:, ::-1], axis=1)[:, ::-1]
    sizes = needed.sum(axis=1, keepdims=True)
    until = np.minimum(forest.visible_until, sizes) + np.cumsum(sizes, axis=0) - sizes
    positions = forest.position_ids if forest.spatial_ids is None else forest.spatial_ids
    moved = np.cumsum(needed) - 1
    return Flat(
        ids=forest.input_ids[needed],
        positions=positions[..., needed],
        visible_until=until[needed],
        sizes=sizes[sizes > 0].tolist(),
        scored=np.flatnonzero(trained[needed]),
        labels=np.maximum(forest.labels[trained], 0),
        is_padding=is_padding,
        pictures=[one._replace(places=moved[one.places]) for one in forest.pictures],
    )
