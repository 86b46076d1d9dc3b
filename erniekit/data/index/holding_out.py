"""Which samples `eval_split` holds out. It goes by content, so that seeds agree."""

import numpy as np
from numpy.typing import NDArray

from erniekit.data.index.tables import Index


def keys_of(index: Index) -> NDArray[np.uint64]:
    """Samples with one key stay on one side: duplicates, and all that ask about the same pictures.

    A picture's key is its file's, so `max_pixels` does not move it.
    """
    keys = index.samples["digest"]
    if not len(index.pictures):
        return keys
    by_picture = image_keys(index)
    by_picture = np.where(by_picture, by_picture, keys)
    # If all rows have the same pictures, only their words can divide them.
    return by_picture if (by_picture != by_picture[0]).any() else keys


def image_keys(index: Index) -> NDArray[np.uint64]:
    """For each sample, a digest of its set of image files, or 0 if it has none."""
    keys = np.zeros(len(index.samples), np.uint64)
    starts = index.pieces["first_token"][index.samples["first_piece"]]
    owners = np.searchsorted(starts, index.pictures["first_token"], "right") - 1
    words = np.frombuffer(index.pictures["digest"].tobytes(), "<u8")[::2]
    owners, words = np.unique([owners.astype(np.uint64), words], axis=1)
    np.bitwise_xor.at(keys, owners, words)
    return keys


def held_out(index: Index, keys: NDArray[np.uint64], share: float) -> NDArray[np.bool_]:
    """Those with the smallest keys."""
    if len(keys) < 2:
        return np.zeros(len(keys), bool)
    count = min(max(1, round(share * len(keys))), len(keys) - 1)
    last = np.partition(keys, count - 1)[count - 1]
    takes_every_picture = len(index.pictures) and keys.min() < last == keys.max()
    return keys < last if takes_every_picture else keys <= last
