"""A forest's attention in blocks, so that the CPU never pays for the whole square."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

from erniekit.ops.attention import Attend, Layout, mask_of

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
    """Gathers rows once so that each block is contiguous, and never repeats grouped heads."""

    def __init__(self, layout: Layout) -> None:
        self._layout = until, _, heads, kv_heads = layout
        # Largest first, so that each block's scores fit in memory that an earlier one freed.
        blocks = sorted(attention_blocks(until), key=lambda b: -len(b.queries) * len(b.keys))
        queries, keys = zip(*blocks)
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
        query_sizes = [count * heads for count in self._query_counts]
        key_sizes = [count * kv_heads for count in self._key_counts]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            dim = query.shape[-1]

            def in_blocks(part: Tensor, rows: str, sizes: list[int]) -> Iterator[Tensor]:
                gathered = paddle.gather(part.reshape([-1, dim]), tensors[rows])
                return (block.reshape([kv_heads, -1, dim]) for block in gathered.split(sizes))

            # The scale goes on the keys, which are the fewest numbers.
            outputs = map(
                _attend,
                in_blocks(query, "query_rows", query_sizes),
                in_blocks(key * dim**-0.5, "key_rows", key_sizes),
                in_blocks(value, "key_rows", key_sizes),
                masks,
            )
            rows = paddle.concat([output.reshape([-1, dim]) for output in outputs])
            return paddle.gather(rows, tensors["original_rows"]).reshape(query.shape)

        return attend


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    scores = paddle.matmul(query, key, transpose_y=True)
    return paddle.matmul(functional.softmax(scores + mask), value)


def _rows_by_head(blocks: Any, heads: int) -> NDArray[np.int64]:
    """Block by block and head by head, the rows of a [positions x heads, dim] matrix."""
    offsets = np.arange(heads)[:, None]
    return np.concatenate([(positions * heads + offsets).ravel() for positions in blocks])
