"""Which samples `eval_split` holds out. It goes by content, so that seeds agree."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.data.index.tables import Index

Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]
_NEVER_HELD_OUT = np.iinfo(np.uint64).max


class Division(NamedTuple):
    """Of one source's samples."""

    held_out: Mask
    #: Not trained either, since a held-out sample is a copy of it, or has one of its images.
    left_out: Mask


def divisions(indices: Sequence[Index], share: float) -> list[Division]:
    """Each source holds out a share of its own. Samples that images link stay on one side."""
    images = list(map(images_of, indices))
    # An image that every sample has, such as a logo, tells nothing about any of them.
    words, counts = np.unique(np.concatenate([own for _, own in images]), return_counts=True)
    in_all = words[counts == sum(len(index.samples) for index in indices)]
    images = [(owners[~np.isin(own, in_all)], own[~np.isin(own, in_all)]) for owners, own in images]

    groups, keys, held_out = _linked_groups(images), [], []
    for index, (owners, own) in zip(indices, images):
        keys.append(_keys(index, owners, [groups[word] for word in own.tolist()]))
        sizes = np.unique(keys[-1][np.unique(owners)], return_counts=True)
        is_too_large = np.isin(keys[-1], sizes[0][sizes[1] > len(index.samples) / 2])
        order = np.where(is_too_large, _NEVER_HELD_OUT, keys[-1])
        held_out.append(_smallest(index, order, share) & ~is_too_large)
    if any(held.any() for held in held_out) or not groups:
        return _with_copies(keys, held_out)

    # All samples are linked. So some are held out, and those that share an image with them go.
    by_sets = divisions_by_image_sets(indices, share)
    unseen = [own[one.held_out[owners]] for one, (owners, own) in zip(by_sets, images)]
    for one, (owners, own) in zip(by_sets, images):
        one.left_out[owners[np.isin(own, np.concatenate(unseen))]] = True
        one.left_out[one.held_out] = False
    return by_sets


def divisions_by_image_sets(indices: Sequence[Index], share: float) -> list[Division]:
    """Only samples with the very same images stay together, as in versions 1 and 2 of the plan."""
    keys = []
    for index in indices:
        own = index.samples["digest"]
        if len(index.pictures):
            by_images = np.where(sets := image_keys(index), sets, own)
            # If all rows have the same images, only their words can divide them.
            own = by_images if (by_images != by_images[0]).any() else own
        keys.append(own)
    return _with_copies(keys, [_smallest(index, own, share) for index, own in zip(indices, keys)])


def images_of(index: Index) -> tuple[NDArray[np.int64], Keys]:
    """Each pair of a sample and an image that it has.

    An image's key is its file's, so `max_pixels` does not move it.
    """
    if not len(index.pictures):
        return np.empty(0, np.int64), np.empty(0, np.uint64)
    starts = index.pieces["first_token"][index.samples["first_piece"]]
    owners = np.searchsorted(starts, index.pictures["first_token"], "right") - 1
    words = np.frombuffer(index.pictures["digest"].tobytes(), "<u8")[::2]
    owners, words = np.unique([owners.astype(np.uint64), words], axis=1)
    return owners.astype(np.int64), words


def image_keys(index: Index) -> Keys:
    """For each sample, a digest of its set of image files, or 0 if it has none."""
    keys = np.zeros(len(index.samples), np.uint64)
    np.bitwise_xor.at(keys, *images_of(index))
    return keys


def _linked_groups(images: list[tuple[NDArray[np.int64], Keys]]) -> dict[int, int]:
    """For each image, a digest of all that are linked to it by standing in one sample."""
    parents: dict[int, int] = {}

    def root(word: int) -> int:
        while (parent := parents.setdefault(word, word)) != word:
            parents[word] = word = parents[parent]
        return word

    for owners, words in images:
        firsts: dict[int, int] = {}
        for owner, word in zip(owners.tolist(), words.tolist()):
            parents[root(word)] = root(firsts.setdefault(owner, word))
    digests: dict[int, int] = defaultdict(int)
    for word in parents:
        digests[root(word)] ^= word
    return {word: digests[root(word)] for word in parents}


def _keys(index: Index, owners: NDArray[np.int64], groups: list[int]) -> Keys:
    """Samples with one key stay on one side. Without images, those are duplicates."""
    if not groups:
        return index.samples["digest"]
    keys = index.samples["digest"].copy()
    keys[owners] = np.array(groups, np.uint64)
    return keys


def _smallest(index: Index, keys: Keys, share: float) -> Mask:
    if len(keys) < 2:
        return np.zeros(len(keys), bool)
    count = min(max(1, round(share * len(keys))), len(keys) - 1)
    last = np.partition(keys, count - 1)[count - 1]
    takes_every_picture = len(index.pictures) and keys.min() < last == keys.max()
    return keys < last if takes_every_picture else keys <= last


def _with_copies(keys: list[Keys], held_out: list[Mask]) -> list[Division]:
    """No source trains what has the key of a sample that another holds out."""
    everywhere = np.unique(np.concatenate([own[held] for own, held in zip(keys, held_out)]))
    divided = []
    for own, held in zip(keys, held_out):
        copies = np.zeros_like(held)
        # Keys that are held out are the smallest, so few need to be looked up.
        near = ~held & (own <= everywhere.max(initial=0))
        copies[near] = np.isin(own[near], everywhere)
        divided.append(Division(held, copies))
    return divided
