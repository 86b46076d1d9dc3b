"""Rows that are valid but suspect: duplicates, and evaluation rows that are also trained."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from erniekit.data.index.dataset import Dataset


def duplicates(dataset: Dataset) -> Iterator[tuple[str, str]]:
    """The place of each repeat, and of the first row with the same tokens."""
    ids, digests = _column(dataset, "digest")
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    originals = firsts[groups]
    for repeat in np.flatnonzero(originals != np.arange(len(ids))):
        yield dataset.place(ids[repeat]), dataset.place(ids[originals[repeat]])


def overlap(training: Dataset, evaluation: Dataset) -> Iterator[tuple[str, str]]:
    """The place of each evaluation row whose first prompt is trained, and where it is."""
    train_ids, train_digests = _column(training, "prompt_digest")
    eval_ids, eval_digests = _column(evaluation, "prompt_digest")
    known, firsts = np.unique(train_digests, return_index=True)
    for row in np.flatnonzero(np.isin(eval_digests, known)):
        match = firsts[np.searchsorted(known, eval_digests[row])]
        yield evaluation.place(eval_ids[row]), training.place(train_ids[match])


def _column(dataset: Dataset, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    values = [source.samples[name] for source in dataset.sources]
    return np.concatenate(dataset.members()), np.concatenate(values)
