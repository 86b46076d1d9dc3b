"""The KV cache: a table with a slot for each computed token, and who attends to which slots."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

from erniekit.models.config import ModelConfig
from erniekit.ops.fused import dtype_of, has_kernels

# WAS-MODULE-DOC The keys and values of generation: one table of slots, a slot for each computed
# token.


Slots = NDArray[np.int64]


class KVCache:
    """Sequences with a common prefix hold the same slots for it. A slot is free once none does."""

    def __init__(self, shape: ModelConfig) -> None:
        self.shape = shape
        self._holders = np.zeros(0, np.int32)
        #: Whether a slot has its keys and values.
        self.is_filled = np.zeros(0, bool)
        #: For each layer, keys and values as [key heads x slots, dim].
        self._tables: dict[int, list[Tensor]] = {}

    @property
    def capacity(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.capacity - np.count_nonzero(self._holders)

    def grow(self, capacity: int) -> None:
        more, heads = capacity - self.capacity, self.shape.num_key_value_heads
        self._holders, self.is_filled = (
            np.pad(flags, (0, more)) for flags in (self._holders, self.is_filled)
        )
        for tables in self._tables.values():
            for number, table in enumerate(tables):
                room = paddle.empty([heads, more, table.shape[1]], table.dtype)
                joined = paddle.concat([table.reshape([heads, -1, table.shape[1]]), room], 1)
                tables[number] = joined.reshape([-1, table.shape[1]])

    def take(self, count: int) -> Slots:
        """The free ones that lie closest together."""
        free = np.flatnonzero(self._holders == 0)
        first = (free[count - 1 :] - free[: len(free) - count + 1]).argmin()
        slots = free[first : first + count].copy()
        self._holders[slots], self.is_filled[slots] = 1, False
        return slots

    def hold(self, slots: Slots) -> None:
        self._holders[slots] += 1

    def release(self, slots: Slots) -> None:
        self._holders[slots] -= 1

    def rows_of(self, slots: Slots) -> NDArray[np.int64]:
        """[key heads, ...]: where the tables have these slots."""
        return np.add.outer(np.arange(self.shape.num_key_value_heads) * self.capacity, slots)

    def tables(self, layer: int, dtype: str) -> list[Tensor]:
        """Its keys and values, which are made at their first use."""
        if layer not in self._tables:
            self._tables[layer] = [self._new_table(dtype) for _ in range(2)]
        return self._tables[layer]

    def write(self, layer: int, rows: Tensor, key: Tensor, value: Tensor) -> None:
        for table, new in zip(self.tables(layer, dtype_of(value)), (key, value)):
            paddle.scatter_(table, rows, new.reshape([-1, new.shape[-1]]).astype(table.dtype))

    def read(self, layer: int, rows: Tensor) -> list[Tensor]:
        """Keys and values, as [rows, dim]. On the CPU, `gather` would use one thread."""
        return [functional.embedding(rows, table) for table in self._tables[layer]]

    def _new_table(self, dtype: str) -> Tensor:
        # XPU2 scatters only float32. Paddle would move the whole table to the host to do it.
        dtype = dtype if _can_scatter(paddle.get_device(), dtype) else "float32"
        rows = self.shape.num_key_value_heads * self.capacity
        return paddle.empty([rows, self.shape.head_dim], dtype)


@functools.cache
def _can_scatter(device: str, dtype: str) -> bool:
    return dtype == "float32" or has_kernels(device, ["scatter"], dtype)


# WAS-MODULE-DOC Which of a pass's new positions attend together, and to which slots of the cache.


# A group costs about as much in calls as this many keys do in copying.
_WORTH_A_GROUP = 512
_MOST_QUERIES = 128


class SequenceSlice(NamedTuple):
    """A sequence up to where this pass takes it. Its last `new` positions are computed."""

    slots: Slots
    new: int


class AttentionGroup(NamedTuple):
    """Queries that attend together. Each sees a leading part of `common` followed by its `own`."""

    queries: Slots
    common: Slots
    #: [queries, keys], padded.
    own: Slots
    seen: Slots


def written_rows(cache: KVCache, stretches: Sequence[SequenceSlice]) -> Slots:
    """[new positions, key heads]: where the tables get a pass's keys and values."""
    return cache.rows_of(np.concatenate([slots[-new:] for slots, new in stretches])).T


def query_rows(shape: ModelConfig, queries: Slots) -> Slots:
    """[key heads, queries x their heads], in which order no product needs a transpose."""
    heads = np.arange(shape.num_attention_heads).reshape(shape.num_key_value_heads, 1, -1)
    return (queries[:, None] * heads.size + heads).reshape(len(heads), -1)


def attention_groups(stretches: Sequence[SequenceSlice]) -> Iterator[AttentionGroup]:
    """Rows that decode behind one prefix read it once, in one product for all of them."""
    decoding, first = {}, 0
    for slots, new in stretches:
        if new == 1:
            decoding[first] = slots
        for start in range(0, new, _MOST_QUERIES) if new > 1 else ():
            places = np.arange(start, min(start + _MOST_QUERIES, new))
            seen = len(slots) - new + 1 + places
            yield AttentionGroup(
                first + places, slots[: seen[-1]], np.empty((0, 0), np.int64), seen
            )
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


def _by_length(sequences: dict[int, Slots], common: Slots) -> Iterator[AttentionGroup]:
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
        yield AttentionGroup(queries[start:end], common, own, lengths[start:end])
