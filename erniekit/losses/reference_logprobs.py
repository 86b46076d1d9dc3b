"""The log-probabilities of whole answers, and those under the reference model, computed once."""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit import distributed
from erniekit.data.batching.forest import IGNORE, Forest, flatten
from erniekit.data.batching.loader import Batch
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


def keys_of(batch: Batch) -> list[int]:
    """For each of its rows. Rows have one key only if the same tokens are trained."""
    sources, first_ids = batch.dataset.sources, batch.dataset.first_ids
    return [
        int(sources[source].index.label_digests[sample - first_ids[source]])
        for pack in batch.packs
        for sample, source in pack[["sample", "source"]].tolist()
    ]


class ReferenceLogprobs:
    """Two log-probabilities for each row under the initial weights, worked out once."""

    def __init__(self) -> None:
        self._scores: dict[int, NDArray[np.float32]] = {}

    def of(self, keys: list[int]) -> NDArray[np.float32]:
        return np.reshape([self._scores[key] for key in keys], (-1, 2))

    def add(
        self,
        batches: Iterable[Batch],
        keys_in: Callable[[Batch], list[int]],
        score: Callable[[Batch], NDArray[Any]],
        every: Any,
    ) -> None:
        """Score the rows of these batches that have no reference yet. Every rank calls this.

        `every` has all keys that the batches can hold, so that later epochs need not be looked at.
        """
        # Ranks share their scores after each epoch, since the next deals the same rows out anew.
        for _, epoch in itertools.groupby(batches, lambda batch: batch.step.epoch):
            if every is not None and all(int(key) in self._scores for key in every):
                return
            found: dict[int, list[float]] = {}
            for batch in epoch:
                keys = keys_in(batch)
                # Where ranks divide the weights, none can compute without the others.
                if distributed.largest(not all(key in self._scores for key in keys)):
                    found.update(zip(keys, score(batch).tolist()))
            self._share(found)

    def save(self, folder: Path) -> None:
        if keys := list(self._scores):
            write_arrays(
                folder / _FILE, {"keys": np.array(keys, np.uint64), "scores": self.of(keys)}
            )

    def load(self, folder: Path) -> None:
        """Every rank calls this. Only rank 0 reads `folder`."""
        found = {}
        if distributed.rank() == 0 and (folder / _FILE).exists():
            keys, scores = (
                read_array(folder / _FILE, name).tolist() for name in ("keys", "scores")
            )
            found = dict(zip(keys, scores))
        self._share(found)

    def _share(self, found: dict[int, list[float]]) -> None:
        for key, scores in itertools.chain.from_iterable(distributed.exchange(list(found.items()))):
            self._scores.setdefault(key, np.array(scores, np.float32))
