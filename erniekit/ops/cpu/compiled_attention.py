"""Attention on the compiled kernels: over a forest, within an image, and over the KV cache."""

import math
from collections.abc import Iterator, Mapping
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops.attention import (
    Attend,
    AttentionGroup,
    AttentionLayout,
    AttentionShape,
    KVLayout,
    only_needed,
)
from erniekit.ops.cpu.arrays import Array, as_array, empty, empty_tensor
from erniekit.ops.cpu.compiled import as_struct, bind, max_threads, panel_width

#: A block has about this many rows of scores, one for each query and head of a group.
_BLOCK_ROWS = 96
#: Decoding queries go into smaller blocks, so that the threads get even shares.
_DECODING_QUERIES = 16
#: Each part of the backward pass has its own sums for all keys and values.
_MAX_PARTS = 8


def _block_queries(shape: AttentionShape) -> int:
    return max(1, _BLOCK_ROWS * shape.kv_heads // shape.heads)


def _shape_with_scratch(shape: AttentionShape, queries: int, keys: int) -> Any:
    """Return the kernels' `Shape` for blocks of up to so many queries and keys."""
    (heads, kv_heads, dim, *_), multiple = shape, panel_width()
    # The keys of a block that decodes are in two runs, each with its padding.
    keys = (math.ceil(keys / multiple) + 1) * multiple
    rows = queries * heads // kv_heads
    size = 2 * (rows * dim + multiple) + (3 * dim + 2 * rows) * keys + 2 * (queries + keys)
    scratch = empty((max_threads(), math.ceil(size / multiple) * multiple))
    struct = as_struct(heads, kv_heads, dim, queries, keys, scratch.shape[1], scratch.ctypes.data)
    struct.holding = scratch  # type: ignore[attr-defined]
    return struct


class _Forest:
    """Which positions see which, as the kernels take it."""

    def __init__(self, length: int, layout: AttentionLayout | None = None) -> None:
        """Without a layout, all positions see each other."""
        self.length = self.max_ancestors = length
        self.struct = as_struct(length, 0, 0, 0)
        if layout:
            self._arrays = np.stack([layout.visible_until, layout.depths()]).astype(np.int64)
            until, depths = self._arrays
            assert (until > np.arange(length)).all() and until.max() <= length
            self.max_ancestors = int(depths.max())
            window = layout.shape.window or 0
            self.struct = as_struct(length, until.ctypes.data, depths.ctypes.data, window)


class ForestAttention:
    """One batch's attention over a forest."""

    arrays: Mapping[str, Array] = {}  # The CPU is its own host, so nothing is uploaded.

    def __init__(self, layout: AttentionLayout) -> None:
        self._forest = _Forest(len(layout.visible_until), layout)

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        return lambda layer, query, key, value: _Attention.apply(query, key, value, self._forest)


def vision_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return _Attention.apply(query, key, value, _Forest(query.shape[0]))


class _Attention(PyLayer):
    """One layer's attention. The backward pass recomputes the scores, which would fill memory."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, forest: _Forest) -> Tensor:
        inputs = [tensor.contiguous() for tensor in (query, key, value)]
        ctx.save_for_backward(*inputs)
        ctx.forest = forest
        ctx.needs_grad = [not tensor.stop_gradient for tensor in (query, key, value)]
        result, values = empty_tensor(query.shape)
        bind("attend", *_arguments(forest, *inputs), values)()
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensor()
        # With so many parts of each KV head, all threads have equally many.
        threads = max_threads()
        parts = min(threads // math.gcd(threads, key.shape[1]), _MAX_PARTS)
        by_part = np.zeros((2, parts, *key.shape), np.float32)
        grads, (query_grad, *kv_grads) = zip(*(empty_tensor(t.shape) for t in (query, key, value)))
        arguments = *_arguments(ctx.forest, query, key, value), as_array(gradient)
        bind("attend_backward", *arguments, query_grad, *by_part, parts)()
        for sums, total in zip(by_part, kv_grads):
            sums.sum(0, out=total)
        return only_needed(grads, ctx.needs_grad)


def _arguments(forest: _Forest, query: Tensor, key: Tensor, value: Tensor) -> tuple[Any, ...]:
    (length, heads, dim), kv_heads = query.shape, key.shape[1]
    assert key.shape == value.shape == [forest.length, kv_heads, dim] and length == forest.length
    shape = AttentionShape(heads, kv_heads, dim)
    queries = _block_queries(shape)
    # A block sees the ancestors of its first query, and itself.
    struct = _shape_with_scratch(shape, queries, min(length, forest.max_ancestors + queries))
    return struct, forest.struct, *map(as_array, (query, key, value))


class CachedAttention:
    """One pass's attention over the KV cache. Its cost does not depend on where the slots lie."""

    arrays: Mapping[str, Array] = {}

    def __init__(self, layout: KVLayout) -> None:
        self._cache, written, groups, shape = layout
        self._written = _as_sizes(written)
        #: The blocks point into these.
        self._groups = [AttentionGroup(*map(_as_sizes, group)) for group in groups]
        blocks = (_blocks(group, shape) for group in self._groups)
        self._blocks = np.array([block for some in blocks for block in some], np.int64)
        self._shape = shape
        self._sizes = int(self._blocks[:, 0].max()), max(int(g.seen.max()) for g in groups)

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        (heads, kv_heads, dim, *_), length = self._shape, len(self._written)
        struct = _shape_with_scratch(self._shape, *self._sizes)
        arguments = self._blocks, len(self._blocks), self._written, self._written.size
        kernel: Any = bind("attend_to_cache", struct, *arguments)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            assert query.shape == [length, heads, dim] and query.dtype == paddle.float32
            assert key.shape == value.shape == [length, kv_heads, dim]
            tables = self._cache.tables(layer, "float32")
            result = paddle.empty_like(query)
            tensors = [*tables, query.contiguous(), key.contiguous(), value.contiguous(), result]
            capacity = tables[0].shape[0] // kv_heads
            kernel(c_int64(capacity), *(c_void_p(tensor.data_ptr()) for tensor in tensors))
            return result

        return attend


def _as_sizes(array: Array | None) -> Any:
    return None if array is None else np.ascontiguousarray(array, np.int64)


def _blocks(group: AttentionGroup, shape: AttentionShape) -> Iterator[tuple[int, ...]]:
    """Yield the kernel's `CachedBlock` for each few queries of a group."""
    queries, common, private, seen, first_seen = group
    step = min(_block_queries(shape), _DECODING_QUERIES if private.size else len(queries))
    for start in range(0, len(queries), step):
        own = queries[start:], common, private[start:], seen[start:]
        yield (
            *(min(step, len(queries) - start), len(common), private.shape[1]),
            *(array.ctypes.data for array in own),
            0 if first_seen is None else first_seen[start:].ctypes.data,
        )
