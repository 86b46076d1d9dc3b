"""Which of a pass's new positions attend together, and to which slots of the cache."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from erniekit.inference.cache import Cache, Slots
from erniekit.models.shape import Shape

# A group costs about as much in calls as this many keys do in copying.
_WORTH_A_GROUP = 512
_MOST_QUERIES = 128


class Stretch(NamedTuple):
    """A sequence up to where this pass takes it. Its last `new` positions are computed."""

    slots: Slots
    new: int


class Group(NamedTuple):
    """Queries that attend together. Each sees a leading part of `common` followed by its `own`."""

    queries: Slots
    common: Slots
    #: [queries, keys], padded.
    own: Slots
    seen: Slots


def written_rows(cache: Cache, stretches: Sequence[Stretch]) -> Slots:
    """[new positions, key heads]: where the tables get a pass's keys and values."""
    return cache.rows_of(np.concatenate([slots[-new:] for slots, new in stretches])).T


def query_rows(shape: Shape, queries: Slots) -> Slots:
    """[key heads, queries x their heads], in which order no product needs a transpose."""
    heads = np.arange(shape.num_attention_heads).reshape(shape.num_key_value_heads, 1, -1)
    return (queries[:, None] * heads.size + heads).reshape(len(heads), -1)


def groups_of(stretches: Sequence[Stretch]) -> Iterator[Group]:
    """Rows that decode behind one prefix read it once, in one product for all of them."""
    decoding, first = {}, 0
    for slots, new in stretches:
        if new == 1:
            decoding[first] = slots
        for start in range(0, new, _MOST_QUERIES) if new > 1 else ():
            places = np.arange(start, min(start + _MOST_QUERIES, new))
            seen = len(slots) - new + 1 + places
            yield Group(first + places, slots[: seen[-1]], np.empty((0, 0), np.int64), seen)
        first += new
    while decoding:
        common = _best_prefix(list(decoding.values()))
        members = [
            q for q, slots in decoding.items() if np.array_equal(slots[: len(common)], common)
        ]
        yield from _by_length({query: decoding.pop(query) for query in members}, common)


def _best_prefix(sequences: list[Slots]) -> Slots:
    """The one that saves the most reading, or an empty one if none is worth it."""
    slots = np.concatenate(sequences)
    depths = np.concatenate([np.arange(1, len(one) + 1) for one in sequences])
    savings = depths * (np.bincount(slots)[slots] - 1)
    best = int(savings.argmax())
    length = depths[best] if savings[best] >= _WORTH_A_GROUP else 0
    return slots[best + 1 - length : best + 1]


def _by_length(sequences: dict[int, Slots], common: Slots) -> Iterator[Group]:
    """Short rows leave the group of a long one where its padding would cost more."""
    queries = np.array(sorted(sequences, key=lambda query: -len(sequences[query])))
    lengths = np.array([len(sequences[query]) for query in queries])
    bounds = [0]
    for number, length in enumerate(lengths):
        if (lengths[bounds[-1]] - length) * (len(lengths) - number) > 2 * _WORTH_A_GROUP:
            bounds.append(number)
    for start, end in itertools.pairwise([*bounds, len(queries)]):
        own = np.empty((end - start, lengths[start] - len(common)), np.int64)
        for row, query in zip(own, queries[start:end]):
            slots = sequences[query]
            # Padding repeats a slot of its own. Another's may not be finite, and 0 x inf is NaN.
            row[:], row[: len(slots) - len(common)] = slots[-1], slots[len(common) :]
        yield Group(queries[start:end], common, own, lengths[start:end])
