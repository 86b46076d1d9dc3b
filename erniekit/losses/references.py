"""DPO's reference log-probabilities, worked out once from the initial weights."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import paddle

from erniekit import distributed
from erniekit.data.batches.stream import Batch
from erniekit.data.index.dataset import Dataset
from erniekit.losses.preference import Pairs, PreferenceLoss
from erniekit.models.decoder import Decoder
from erniekit.models.store.tensors import read_array, write_arrays
from erniekit.readers.base import BaseReader

_FILE = "reference.safetensors"


def add_references(
    loss: PreferenceLoss,
    decoder: Decoder,
    reader: BaseReader,
    dataset: Dataset,
    batches: Iterable[Batch],
) -> None:
    """Score the pairs of these batches that have no reference yet. Every rank calls this."""
    decoder.eval()
    # Ranks share their scores after each epoch, since the next deals the same pairs out anew.
    for _, epoch in itertools.groupby(batches, lambda batch: batch.step.epoch):
        found: dict[int, list[float]] = {}
        for batch in epoch:
            pairs = Pairs(batch)
            if not all(key in loss.reference for key in pairs.keys):
                with paddle.no_grad():
                    scores = pairs.totals(decoder(batch.forest)).tolist()
                found.update(zip(pairs.keys, scores))
        _share(loss, found)


def save_references(loss: PreferenceLoss, folder: Path) -> None:
    keys = np.array(list(loss.reference), np.uint64)
    write_arrays(folder / _FILE, {"keys": keys, "scores": np.stack([*loss.reference.values()])})


def load_references(loss: PreferenceLoss, folder: Path) -> None:
    """Every rank calls this. Only rank 0 reads `folder`."""
    found = {}
    if distributed.rank() == 0 and (folder / _FILE).exists():
        keys, scores = (read_array(folder / _FILE, name).tolist() for name in ("keys", "scores"))
        found = dict(zip(keys, scores))
    _share(loss, found)


def _share(loss: PreferenceLoss, found: dict[int, list[float]]) -> None:
    for key, scores in itertools.chain.from_iterable(distributed.exchange(list(found.items()))):
        loss.reference.setdefault(key, np.array(scores, np.float32))
