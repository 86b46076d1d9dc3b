"""Generation's attention on the CPU, whose products read the cache where it lies.

A sequence's slots are a few runs of neighbours, and each run is a matrix of its own.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from erniekit.inference.kv_cache import (
    AttentionGroup,
    KVCache,
    SequenceSlice,
    Slots,
    attention_groups,
    query_rows,
    written_rows,
)
from erniekit.ops.attention import HIDDEN, Attend
from erniekit.ops.cpu import mkl
from erniekit.ops.cpu.arrays import FLOAT32, Array, array_of, blank, empty
from erniekit.ops.cpu.onednn import to_softmax

#: Rows of scores are padded to a multiple of this, since each width has a kernel of its own.
_WIDTHS = 16


class _Run(NamedTuple):
    """Keys that lie together, and the rows of scores that have them."""

    row: int
    rows: int
    column: int
    slot: int
    keys: int


class InPlaceAttention:
    """Its calls are written down once for a pass, on arrays that all layers use in turn."""

    arrays: Mapping[str, Array] = {}

    def __init__(self, cache: KVCache, stretches: Sequence[SequenceSlice]) -> None:
        self._cache, shape, groups = cache, cache.shape, list(attention_groups(stretches))
        self._written, heads = written_rows(cache, stretches), shape.num_attention_heads
        self._order = query_rows(shape, np.concatenate([group.queries for group in groups]))
        self._queries, self._results = both = empty((2, *self._order.shape, shape.head_dim))
        ends = np.cumsum([len(group.queries) for group in groups]) * (heads // len(self._order))
        scores = empty([heads * max(len(group.queries) * _width(group) for group in groups)])
        self._blocks = [
            _Block(group, cache, own, scores)
            for group, own in zip(groups, np.split(both, ends[:-1], 2))
        ]

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        return self._attend

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = map(array_of, self._cache.tables(layer, "float32"))
        keys[self._written], values[self._written] = array_of(key), array_of(value)
        dim = keys.shape[1]
        array_of(query).reshape(-1, dim).take(self._order, 0, self._queries, "clip")
        for block in self._blocks:
            block.attend(keys, values)
        result, attended = blank(query.shape)
        attended.reshape(-1, dim)[self._order] = self._results
        return result


class _Block:
    """A group's products."""

    def __init__(
        self, group: AttentionGroup, cache: KVCache, own_rows: Array, memory: Array
    ) -> None:
        queries, results = own_rows
        (kv_heads, rows, dim), width = queries.shape, _width(group)
        per_head, first_hidden = rows // len(group.queries), group.seen.min()
        scores = memory[: kv_heads * rows * width].reshape(kv_heads, rows, width)
        self._last_scores = scores[:, :, first_hidden:]
        self._is_hidden = np.arange(first_hidden, width) >= group.seen.repeat(per_head)[:, None]
        self._softmax = to_softmax(*[scores.reshape(-1, width)] * 2)

        def operands(runs: Sequence[_Run], heads: Array) -> tuple[mkl.Matrices, ...]:
            row, rows, column, slot, keys = np.transpose(runs)
            offsets = cache.rows_of(slot).T * dim * FLOAT32.itemsize
            return (
                mkl.Matrices(_addresses(heads, row, 0), rows, dim, dim),
                mkl.Matrices(offsets, keys, dim, dim),
                mkl.Matrices(_addresses(scores, row, column), rows, keys, width),
            )

        turns, held = _turns(group, per_head), (own_rows, scores)
        everything = operands([run for turn in turns for run in turn], queries)
        self._score = mkl.Products(*everything, holding=held, transposed=True, scale=dim**-0.5)
        self._mixes = [
            mkl.Products(*operands(turn, results)[::-1], holding=held, adds=number > 0)
            for number, turn in enumerate(turns)
        ]

    def attend(self, keys: Array, values: Array) -> None:
        self._score(keys)
        # Not added, since the padding has whatever was there before.
        np.copyto(self._last_scores, np.float32(HIDDEN), where=self._is_hidden)
        self._softmax()
        for mix in self._mixes:
            mix(values)


def _turns(group: AttentionGroup, per_head: int) -> list[list[_Run]]:
    """The runs of one turn have no row in common, so that threads may add them up at once."""
    shared = len(group.common)
    common = [[_Run(0, len(group.queries) * per_head, *run)] for run in _runs(group.common, 0)]
    own = defaultdict(list)
    for number, (slots, seen) in enumerate(zip(group.own, group.seen)):
        for turn, run in enumerate(_runs(slots[: seen - shared], shared)):
            own[turn].append(_Run(number * per_head, per_head, *run))
    return [*common, *own.values()]


def _runs(slots: Slots, column: int) -> Iterator[tuple[int, int, int]]:
    """Each one's first column, first slot and length."""
    bounds = [0, *(slots[1:] - slots[:-1] != 1).nonzero()[0] + 1, len(slots)]
    for start, end in zip(bounds, bounds[1:]) if len(slots) else ():
        yield column + start, slots[start], end - start


def _width(group: AttentionGroup) -> int:
    return -(-int(group.seen.max()) // _WIDTHS) * _WIDTHS


def _addresses(array: Array, rows: Array, columns: Array | int) -> Array:
    """[runs, key heads]"""
    by_head, by_row, by_column = array.strides
    firsts = array.ctypes.data + rows * by_row + columns * by_column
    return np.add.outer(firsts, np.arange(len(array)) * by_head)
