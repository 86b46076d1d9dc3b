"""The log-probabilities of whole answers, and those under the reference model, computed once."""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.data.batching.batch import Batch, reference_keys
from erniekit.data.batching.forest import IGNORE, Forest, flatten
from erniekit.data.batching.loader import PlannedBatch
from erniekit.data.index.dataset import Dataset
from erniekit.distributed import ParallelDims
from erniekit.models.model import Model
from erniekit.models.safetensors_io import read_array, write_arrays

# WAS-MODULE-DOC Where the answers of a batch are among its labels, and their whole log-
# probabilities.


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


_FILE = "reference.safetensors"


class ReferenceLogprobs:
    """Two log-probabilities for each row under the initial weights, worked out once."""

    def __init__(self, dims: ParallelDims) -> None:
        self._dims = dims
        self._scores: dict[int, NDArray[np.float32]] = {}

    def of(self, batch: Batch) -> NDArray[np.float32]:
        """Return [rows, 2]."""
        return self._by_key([row.reference_key for row in batch.rows])

    def _by_key(self, keys: list[int]) -> NDArray[np.float32]:
        return np.reshape([self._scores[key] for key in keys], (-1, 2))

    def add(
        self,
        batches: Iterable[PlannedBatch],
        score: Callable[[Batch], NDArray[Any]],
        dataset: Dataset | None,
    ) -> None:
        """Score the rows of these batches that have no reference yet. Every rank calls this.

        Once every row of `dataset` has its reference, later epochs are not looked at.
        """
        every = reference_keys(dataset) if dataset else None
        # Ranks share their scores after each epoch, since the next deals the same rows out anew.
        for _, epoch in itertools.groupby(batches, lambda batch: batch.step.epoch):
            if every is not None and all(int(key) in self._scores for key in every):
                return
            found: dict[int, list[float]] = {}
            for batch in epoch:
                keys = [row.reference_key for row in batch.rows]
                # Where ranks divide the weights, none can compute without the others.
                if self._dims.all_max(not all(key in self._scores for key in keys)):
                    found.update(zip(keys, score(batch).tolist()))
            self._share(found)

    def save(self, folder: Path) -> None:
        if keys := list(self._scores):
            write_arrays(
                folder / _FILE, {"keys": np.array(keys, np.uint64), "scores": self._by_key(keys)}
            )

    def load(self, folder: Path) -> None:
        """Every rank calls this. Only rank 0 reads `folder`."""
        found = {}
        if self._dims.rank == 0 and (folder / _FILE).exists():
            keys, scores = (
                read_array(folder / _FILE, name).tolist() for name in ("keys", "scores")
            )
            found = dict(zip(keys, scores))
        self._share(found)

    def _share(self, found: dict[int, list[float]]) -> None:
        for key, scores in itertools.chain.from_iterable(
            self._dims.all_gather(list(found.items()))
        ):
            self._scores.setdefault(key, np.array(scores, np.float32))
