"""Which samples `eval_split` holds out. It goes by content, so that seeds agree."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.data.index.format import Index

Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]
#: Each pair of a sample and an image that it has: the samples' numbers, and the images' keys.
Images = tuple[NDArray[np.int64], Keys]
_NO_KEYS = np.empty(0, np.uint64)
_NEVER_HELD_OUT = np.iinfo(np.uint64).max


class Split(NamedTuple):
    """Of one source's samples."""

    held_out: Mask
    #: Not trained either, since a held-out sample is a copy of it, or has one of its images.
    left_out: Mask


def split_sources(indices: Sequence[Index], share: float) -> list[Split]:
    """Each source holds out a share of its own, and no held-out image is trained.

    Three ways are tried. The first that gives each source with images enough rows is taken.
    """
    images = [images_of(index) for index in indices]
    strict = _by_linked_images(indices, images, share, _NO_KEYS)
    if not any(len(index.images) for index in indices):
        return strict
    logos = np.concatenate([_in_most_samples(*pairs) for pairs in images])
    images = [_without_logos(*pairs, logos) for pairs in images]
    candidates = [
        strict,
        _by_linked_images(indices, images, share, logos),
        _by_leaving_out(indices, images, share),
    ]
    usable = [divided for divided in candidates if _has_both_sides(divided)]
    if usable:
        return max(usable, key=lambda divided: _sources_with_enough(indices, divided, share))
    if all(np.isin(keys, logos).all() for _, keys in images):
        # All rows ask about the same images, so only their text can divide them.
        return split_by_image_sets(indices, share)
    return strict


def _by_linked_images(
    indices: Sequence[Index], images: list[Images], share: float, logos: Keys
) -> list[Split]:
    """Samples that images link stay on one side. One that has any of `logos` is trained."""
    groups, keys, held_out = _linked_groups(images), [], []
    for index, (owners, own) in zip(indices, images):
        keys.append(_keys(index, owners, [groups[key] for key in own.tolist()]))
        group_keys, sizes = np.unique(keys[-1][np.unique(owners)], return_counts=True)
        is_trained = np.isin(keys[-1], group_keys[sizes > len(index.samples) / 2])
        is_trained[owners[np.isin(own, logos)]] = True
        order = np.where(is_trained, _NEVER_HELD_OUT, keys[-1])
        held_out.append(_smallest(index, order, share) & ~is_trained)
    return _with_copies(keys, held_out)


def _by_leaving_out(indices: Sequence[Index], images: list[Images], share: float) -> list[Split]:
    """For samples that are all linked: hold out some, and drop those that share their images."""
    divided = split_by_image_sets(indices, share)
    unseen = np.concatenate(
        [keys[division.held_out[owners]] for division, (owners, keys) in zip(divided, images)]
    )
    for division, (owners, keys) in zip(divided, images):
        division.left_out[owners[np.isin(keys, unseen)]] = True
        division.left_out[division.held_out] = False
    return divided


def _in_most_samples(owners: NDArray[np.int64], keys: Keys) -> Keys:
    """Such an image, like a logo, tells nothing about any one sample."""
    different, counts = np.unique(keys, return_counts=True)
    return different[counts > len(np.unique(owners)) / 2]


def _without_logos(owners: NDArray[np.int64], keys: Keys, logos: Keys) -> Images:
    """A sample that has no other image is about the logo, and keeps it."""
    is_logo = np.isin(keys, logos)
    is_kept = ~is_logo | ~np.isin(owners, owners[~is_logo])
    return owners[is_kept], keys[is_kept]


def _has_both_sides(divided: list[Split]) -> bool:
    holds_out = any(held_out.any() for held_out, _ in divided)
    return holds_out and any(not (held_out | left_out).all() for held_out, left_out in divided)


def _sources_with_enough(indices: Sequence[Index], divided: list[Split], share: float) -> int:
    """How many sources with images hold out at least half of their share, and train something."""
    return sum(
        bool(held_out.sum() >= share * len(held_out) / 2 and not (held_out | left_out).all())
        for index, (held_out, left_out) in zip(indices, divided)
        if len(index.images)
    )


def split_by_image_sets(indices: Sequence[Index], share: float) -> list[Split]:
    """Only samples with the very same images stay together, as in versions 1 and 2 of the plan."""
    keys = []
    for index in indices:
        own = index.samples["digest"]
        if len(index.images):
            by_images = np.where(sets := image_keys(index), sets, own)
            # If all rows have the same images, only their words can divide them.
            own = by_images if (by_images != by_images[0]).any() else own
        keys.append(own)
    return _with_copies(keys, [_smallest(index, own, share) for index, own in zip(indices, keys)])


def images_of(index: Index) -> Images:
    """An image's key is that of its pixels, so its format and `max_pixels` do not change it."""
    return _with_owners(index, index.images["pixel_digest"])


def image_keys(index: Index) -> Keys:
    """For each sample, a digest of its set of image files, or 0 if it has none."""
    files = np.frombuffer(index.images["digest"].tobytes(), "<u8")[::2]
    keys = np.zeros(len(index.samples), np.uint64)
    np.bitwise_xor.at(keys, *_with_owners(index, files))
    return keys


def _with_owners(index: Index, keys: Keys) -> Images:
    if not len(keys):
        return np.empty(0, np.int64), _NO_KEYS
    starts = index.pieces["first_token"][index.samples["first_piece"]]
    owners = np.searchsorted(starts, index.images["first_token"], "right") - 1
    owners, keys = np.unique([owners.astype(np.uint64), keys], axis=1)
    return owners.astype(np.int64), keys


def _linked_groups(images: list[Images]) -> dict[int, int]:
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
    takes_every_image = len(index.images) and keys.min() < last == keys.max()
    return keys < last if takes_every_image else keys <= last


def _with_copies(keys: list[Keys], held_out: list[Mask]) -> list[Split]:
    """No source trains what has the key of a sample that another holds out."""
    everywhere = np.unique(np.concatenate([own[held] for own, held in zip(keys, held_out)]))
    divided = []
    for own, held in zip(keys, held_out):
        copies = np.zeros_like(held)
        # Keys that are held out are the smallest, so few need to be looked up.
        near = ~held & (own <= everywhere.max(initial=0))
        copies[near] = np.isin(own[near], everywhere)
        divided.append(Split(held, copies))
    return divided
