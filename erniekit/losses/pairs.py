"""Where the answers of a batch are among its labels, and their whole log-probabilities."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.data.batches.flat import flatten
from erniekit.data.batches.forest import IGNORE, Forest
from erniekit.models.model import Model


def side_lengths(forest: Forest) -> NDArray[np.int64]:
    """[pairs, 2]: the trained tokens of the chosen and the rejected side."""
    trained = forest.labels != IGNORE
    return np.bincount(2 * forest.piece_ids[trained] + forest.sides[trained]).reshape(-1, 2)


def piece_lengths(forest: Forest) -> NDArray[np.int64]:
    return np.bincount(forest.piece_ids[forest.labels != IGNORE])


def totals(scores: Tensor, lengths: NDArray[np.int64]) -> Tensor:
    """In the shape of `lengths`."""
    answers = scores.split(lengths.ravel().tolist())
    return paddle.stack([answer.sum() for answer in answers]).reshape(lengths.shape)


@paddle.no_grad()
def measured(model: Model, forest: Forest, lengths: NDArray[np.int64]) -> NDArray[Any]:
    """The same from a pass of its own. Ranks that divide the weights need one for padding too."""
    if model.training:
        model.eval()
    scores = model(model.upload(model.prepare(flatten(forest))))
    return totals(scores, lengths).numpy() if lengths.size else np.zeros(lengths.shape)
