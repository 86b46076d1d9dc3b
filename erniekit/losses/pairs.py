"""Where the pairs of a batch are among its labels."""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.data.batches.forest import IGNORE, Forest


def side_lengths(forest: Forest) -> NDArray[np.int64]:
    """[pairs, 2]: the trained tokens of the chosen and the rejected side."""
    trained = forest.labels != IGNORE
    return np.bincount(2 * forest.piece_ids[trained] + forest.sides[trained]).reshape(-1, 2)


def side_totals(scores: Tensor, forest: Forest) -> Tensor:
    """[pairs, 2]: each side's log-probability."""
    sides = scores.split(side_lengths(forest).ravel().tolist())
    return paddle.stack([side.sum() for side in sides]).reshape([-1, 2])
