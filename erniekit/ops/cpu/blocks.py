"""A forest's attention in blocks, so that the CPU never pays for the whole square."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, _C_ops
from paddle.autograd import PyLayer
from paddle.nn import functional

from erniekit.ops.attention import Attend, AttentionLayout, mask_of
from erniekit.ops.cpu.arrays import dealt, on_threads

# Below this many queries, a block costs more in calls than it saves in arithmetic.
_FEWEST_QUERIES = 48
_MOST_QUERIES = 128
# Each part copies the keys before it. With fewer parts, their large scores fragment the heap.
_MOST_PARTS = 32


class Block(NamedTuple):
    queries: NDArray[np.int64]
    #: The positions that any of the queries sees: the block's ancestors, then itself.
    keys: NDArray[np.int64]


def attention_blocks(visible_until: NDArray[Any]) -> Iterator[Block]:
    """One block for each unbranched run. Short runs are joined, and long ones divided."""
    length = len(visible_until)
    bounds = [0]
    for run_end in np.unique(visible_until).tolist():
        start = bounds[-1]
        if run_end - start >= _FEWEST_QUERIES or run_end == length:
            parts = min(math.ceil((run_end - start) / _MOST_QUERIES), _MOST_PARTS)
            bounds += [start + (run_end - start) * part // parts for part in range(1, parts + 1)]
    for start, end in itertools.pairwise(bounds):
        yield Block(np.arange(start, end), np.flatnonzero(visible_until[:end] > start))


class BlockAttention:
    """The heads of a group are more rows of one matrix, so their keys are never repeated."""

    def __init__(self, layout: AttentionLayout) -> None:
        self._layout = until, _, heads, kv_heads = layout
        queries, keys = zip(*attention_blocks(until))
        self._query_counts, self._key_counts = list(map(len, queries)), list(map(len, keys))
        query_rows = _rows_by_head(queries, heads)
        self.arrays = {
            "queries": np.concatenate(queries),
            "keys": np.concatenate(keys),
            "keys_until": until[np.concatenate(keys)],
            "query_rows": query_rows,
            "key_rows": _rows_by_head(keys, kv_heads),
            "original_rows": np.argsort(query_rows),
        }

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        *_, heads, kv_heads = self._layout
        places = [tensors["queries"].split(self._query_counts)]
        places += [tensors[name].split(self._key_counts) for name in ("keys", "keys_until")]
        masks = [mask_of(*block).tile([heads // kv_heads, 1]) for block in zip(*places)]
        query_rows = tensors["query_rows"].split([n * heads for n in self._query_counts])
        key_rows = tensors["key_rows"].split([n * kv_heads for n in self._key_counts])
        parts = list(map(_Part, itertools.count(), query_rows, key_rows, masks))
        hands = dealt(parts, lambda part: math.prod(part.mask.shape))
        work = _Work(hands, tensors["original_rows"], kv_heads)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            dim = query.shape[-1]
            # The scale goes on the keys, which are the fewest numbers.
            rows = (part.reshape([-1, dim]) for part in (query, key * dim**-0.5, value))
            return _Attention.apply(*rows, work).reshape(query.shape)

        return attend


class _Part(NamedTuple):
    """A block on the device."""

    number: int
    query_rows: Tensor
    key_rows: Tensor
    mask: Tensor


class _Work(NamedTuple):
    #: The parts of each thread.
    hands: list[list[_Part]]
    original_rows: Tensor
    kv_heads: int

    def taken(self, rows: Tensor, places: Tensor) -> Tensor:
        return paddle.gather(rows, places).reshape([self.kv_heads, -1, rows.shape[1]])

    def joined(self, by_part: dict[int, Tensor]) -> Tensor:
        rows = paddle.concat([by_part[number].flatten(0, 1) for number in range(len(by_part))])
        return paddle.gather(rows, self.original_rows)


class _Attention(PyLayer):
    """Blocks run side by side. Their scores are made again, since they would fill the memory."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, work: _Work) -> Tensor:
        context.save_for_backward(query, key, value)
        context.work, context.wanted = work, [not own.stop_gradient for own in (query, key, value)]
        attended = {}

        def attend(hand: list[_Part]) -> None:
            for number, query_rows, key_rows, mask in hand:
                weights = _weights(work.taken(query, query_rows), work.taken(key, key_rows), mask)
                attended[number] = paddle.matmul(weights, work.taken(value, key_rows))

        on_threads(attend, work.hands, len(work.hands))
        return work.joined(attended)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value), work, for_queries = context.saved_tensor(), context.work, {}

        def go_back(hand: list[_Part]) -> list[Tensor]:
            totals = [paddle.zeros_like(key), paddle.zeros_like(value)]
            for number, query_rows, key_rows, mask in hand:
                queries, above = (work.taken(own, query_rows) for own in (query, gradient))
                keys, values = (work.taken(own, key_rows) for own in (key, value))
                weights = _weights(queries, keys, mask)
                for_weights = paddle.matmul(above, values, transpose_y=True)
                for_scores = _C_ops.softmax_grad(weights, for_weights, -1)
                for_queries[number] = paddle.matmul(for_scores, keys)
                for total, left, right in zip(totals, (for_scores, weights), (queries, above)):
                    own = paddle.matmul(left, right, transpose_x=True)
                    total.index_add_(key_rows, 0, own.flatten(0, 1))
            return totals

        by_hand = on_threads(go_back, work.hands, len(work.hands))
        gradients = work.joined(for_queries), *(paddle.add_n(list(own)) for own in zip(*by_hand))
        return tuple(own if wanted else None for own, wanted in zip(gradients, context.wanted))


def _weights(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    return functional.softmax(paddle.matmul(queries, keys, transpose_y=True).add_(mask))


def _rows_by_head(blocks: Any, heads: int) -> NDArray[np.int64]:
    """Block by block and head by head, the rows of a [positions x heads, dim] matrix."""
    offsets = np.arange(heads)[:, None]
    return np.concatenate([(positions * heads + offsets).ravel() for positions in blocks])
