"""Attention over the KV cache on the CPU, whose matmuls read the cache in place.

A sequence's slots are a few runs of neighbours, and each run is a matrix of its own.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from erniekit.ops.attention import MASKED_SCORE, Attend, AttentionGroup, KVLayout, KVStore, Slots
from erniekit.ops.cpu import mkl
from erniekit.ops.cpu.arrays import FLOAT32, Array, as_array, empty, empty_tensor
from erniekit.ops.cpu.onednn import bind_softmax

#: Rows of scores are padded to a multiple of this, since each width has a kernel of its own.
_WIDTH_MULTIPLE = 16


class _Run(NamedTuple):
    """Keys in adjacent slots, and the rectangle of scores that they give."""

    row: int
    rows: int
    column: int
    slot: int
    keys: int


class InPlaceAttention:
    """One pass's attention. Its calls are bound once, to buffers that all layers reuse."""

    arrays: Mapping[str, Array] = {}

    def __init__(self, layout: KVLayout) -> None:
        self._cache, self._written, groups, (heads, _, dim, *_) = layout
        self._order = layout.query_rows(np.concatenate([group.queries for group in groups]))
        self._queries, self._results = both = empty((2, *self._order.shape, dim))
        ends = np.cumsum([len(group.queries) for group in groups]) * (heads // len(self._order))
        scores = empty([heads * max(len(group.queries) * _padded_width(group) for group in groups)])
        self._blocks = [
            _Block(group, self._cache, rows, scores)
            for group, rows in zip(groups, np.split(both, ends[:-1], 2))
        ]

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        return self._attend

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = map(as_array, self._cache.tables(layer, "float32"))
        keys[self._written], values[self._written] = as_array(key), as_array(value)
        dim = keys.shape[1]
        as_array(query).reshape(-1, dim).take(self._order, 0, self._queries, "clip")
        for block in self._blocks:
            block.attend(keys, values)
        result, attended = empty_tensor(query.shape)
        attended.reshape(-1, dim)[self._order] = self._results
        return result


class _Block:
    """The matmuls and the softmax of one attention group."""

    def __init__(
        self, group: AttentionGroup, cache: KVStore, queries_and_results: Array, memory: Array
    ) -> None:
        queries, results = queries_and_results
        (kv_heads, rows, dim), width = queries.shape, _padded_width(group)
        per_head = rows // len(group.queries)
        first_masked = group.seen.min() if group.first_seen is None else 0
        scores = memory[: kv_heads * rows * width].reshape(kv_heads, rows, width)
        self._last_scores = scores[:, :, first_masked:]
        self._is_masked = np.arange(first_masked, width) >= group.seen.repeat(per_head)[:, None]
        if group.first_seen is not None:
            self._is_masked |= np.arange(width) < group.first_seen.repeat(per_head)[:, None]
        self._softmax = bind_softmax(*[scores.reshape(-1, width)] * 2)

        def operands(runs: Sequence[_Run], heads: Array) -> tuple[mkl.Matrices, ...]:
            row, rows, column, slot, keys = np.transpose(runs)
            offsets = cache.table_rows(slot).T * dim * FLOAT32.itemsize
            return (
                mkl.Matrices(_addresses(heads, row, 0), rows, dim, dim),
                mkl.Matrices(offsets, keys, dim, dim),
                mkl.Matrices(_addresses(scores, row, column), rows, keys, width),
            )

        rounds, held = _rounds(group, per_head), (queries_and_results, scores)
        everything = operands([run for runs in rounds for run in runs], queries)
        self._score = mkl.BatchedMatmul(*everything, holding=held, transposed=True, scale=dim**-0.5)
        self._weighted_sums = [
            mkl.BatchedMatmul(*operands(runs, results)[::-1], holding=held, adds=number > 0)
            for number, runs in enumerate(rounds)
        ]

    def attend(self, keys: Array, values: Array) -> None:
        self._score(keys)
        # The mask is written and not added, since the padding holds whatever was there before.
        np.copyto(self._last_scores, np.float32(MASKED_SCORE), where=self._is_masked)
        self._softmax()
        for weighted_sum in self._weighted_sums:
            weighted_sum(values)


def _rounds(group: AttentionGroup, per_head: int) -> list[list[_Run]]:
    """Divide runs into rounds that share no row, so that threads may add one up at once."""
    shared = len(group.common)
    common = [[_Run(0, len(group.queries) * per_head, *run)] for run in _runs(group.common, 0)]
    private = defaultdict(list)
    for number, (slots, seen) in enumerate(zip(group.private, group.seen)):
        for round_number, run in enumerate(_runs(slots[: seen - shared], shared)):
            private[round_number].append(_Run(number * per_head, per_head, *run))
    return [*common, *private.values()]


def _runs(slots: Slots, column: int) -> Iterator[tuple[int, int, int]]:
    """Yield the first column, first slot and length of each run of adjacent slots."""
    if not len(slots):
        return
    bounds = [0, *(slots[1:] - slots[:-1] != 1).nonzero()[0] + 1, len(slots)]
    for start, end in zip(bounds, bounds[1:]):
        yield column + start, slots[start], end - start


def _padded_width(group: AttentionGroup) -> int:
    return -(-int(group.seen.max()) // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE


def _addresses(array: Array, rows: Array, columns: Array | int) -> Array:
    """Return the address of each (row, column) in each head's matrix, as [runs, KV heads]."""
    by_head, by_row, by_column = array.strides
    firsts = array.ctypes.data + rows * by_row + columns * by_column
    return np.add.outer(firsts, np.arange(len(array)) * by_head)
