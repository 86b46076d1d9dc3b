"""Attention on the CPU, in blocks of queries, so that it never pays for the whole square.

For a forest, oneDNN takes one KV head of one block at a time, so that the scores stay in the CPU
cache. That is hundreds of short calls for each layer, and Python would spend longer on their
arguments than they take. So they are bound once for a batch, to buffers that all layers reuse.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops.attention import MASKED_SCORE, Attend, AttentionLayout, bidirectional_attention
from erniekit.ops.cpu import mkl, onednn
from erniekit.ops.cpu.arrays import FLOAT32, Array, as_array, empty, empty_tensor
from erniekit.ops.cpu.onednn import bind_matmul, bind_softmax
from erniekit.ops.cpu.threads import partition, run_on_threads

# Below this many queries, a block costs more in calls than it saves in arithmetic.
_MIN_QUERIES = 48
_MAX_QUERIES = 128
# Each part copies the keys before it. With fewer parts, their large scores fragment the heap.
_MAX_PARTS = 32
#: The size of a block in a vision encoder's attention.
_BLOCK_SCORES, _MIN_VISION_QUERIES = 1 << 19, 128
# Within this, exp needs no shift: it neither overflows nor gives denormal numbers, which are slow.
_SAFE_SCORE = 60

_Calls = Iterator[Callable[[], object]]


class Block(NamedTuple):
    """Neighbouring queries that attend in one matmul, and their keys."""

    queries: NDArray[np.int64]
    #: The positions that any of the queries sees: the block's ancestors, then itself.
    keys: NDArray[np.int64]


def attention_blocks(visible_until: NDArray[Any]) -> Iterator[Block]:
    """Yield a block for each unbranched run. Short runs are joined, and long ones divided."""
    length = len(visible_until)
    bounds = [0]
    for run_end in np.unique(visible_until).tolist():
        start = bounds[-1]
        if run_end - start >= _MIN_QUERIES or run_end == length:
            parts = min(math.ceil((run_end - start) / _MAX_QUERIES), _MAX_PARTS)
            bounds += [start + (run_end - start) * part // parts for part in range(1, parts + 1)]
    for start, end in itertools.pairwise(bounds):
        yield Block(np.arange(start, end), np.flatnonzero(visible_until[:end] > start))


class _MaskedBlock(NamedTuple):
    """A block's rows in the query buffer, the positions of its keys, and its additive mask."""

    rows: slice
    keys: Array
    #: The mask of the last keys. All queries see those before them.
    mask: Array

    @property
    def size(self) -> int:
        return len(self.mask) * len(self.keys)

    def as_scores(self, memory: Array) -> Array:
        return memory[: self.size].reshape(-1, len(self.keys))


class OneDnnAttention:
    """One batch's attention over a forest."""

    arrays: Mapping[str, Array] = {}  # The CPU is its own host, so nothing is uploaded.

    def __init__(self, layout: AttentionLayout, dtype: np.dtype[Any]) -> None:
        self._layout = until, _, (heads, kv_heads, _, window, _) = layout
        self._dtype = dtype
        self._blocks = []
        group = heads // kv_heads
        depths = layout.depths() if window else until[:0]
        for queries, keys in attention_blocks(until):
            first, last = queries[[0, -1]]
            query_rows = queries.repeat(group)[:, None]
            if window and depths[queries].max() >= window:
                keys = keys[depths[keys] > depths[queries].min() - window]
                is_masked = (query_rows < keys) | (query_rows >= until[keys])
                is_masked |= depths[query_rows] - depths[keys] >= window
            else:
                later = keys[np.append((keys > first) | (until[keys] <= last), True).argmax() :]
                is_masked = (query_rows < later) | (query_rows >= until[later])
            mask = is_masked * np.float32(MASKED_SCORE)
            self._blocks.append(_MaskedBlock(slice(first * group, (last + 1) * group), keys, mask))

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        workspace = cache(partial(_Workspace, self._layout, self._blocks, self._dtype))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return _Attention.apply(query, key, value, workspace(query.shape[2]))

        return attend


class _Buffers(NamedTuple):
    """Arrays by KV head. Each query head of a group is a row, so a block's rows are adjacent."""

    #: [KV heads, positions x heads of a group, dim]
    queries: Array
    result_grads: Array
    #: The forward pass's result, and then the queries' gradient.
    results: Array
    #: [2, KV heads, positions, dim]
    keys_and_values: Array


class _Workspace:
    """A batch's buffers, and the workers that compute on them."""

    def __init__(
        self, layout: AttentionLayout, blocks: list[_MaskedBlock], dtype: np.dtype[Any], dim: int
    ) -> None:
        until, _, (heads, kv_heads, *_) = layout
        size = kv_heads, len(until) * heads // kv_heads, dim
        keys = empty((2, kv_heads, len(until), dim), dtype)
        self.arrays = _Buffers(empty(size, dtype), empty(size, dtype), empty(size), keys)
        queues = partition(blocks, lambda block: block.size)
        self.workers = [_Worker(queue, self.arrays) for queue in queues]

    def load(self, tensor: Tensor, buffer: Array) -> None:
        """Copy [positions, heads, dim] into a buffer."""
        source = _by_kv_head(as_array(tensor), len(buffer))
        onednn.copy(source, buffer.reshape(len(buffer), len(tensor), -1))

    def to_tensor(self, values: Array, length: int) -> Tensor:
        """Copy a buffer out, as [positions, heads, dim]."""
        kv_heads, rows, dim = values.shape
        result, array = empty_tensor((length, kv_heads * rows // length, dim))
        onednn.copy(values.reshape(kv_heads, length, -1), _by_kv_head(array, kv_heads))
        return result

    def run(self, get_calls: Callable[["_Worker"], list[Callable[[], object]]]) -> None:
        def make_calls(worker: _Worker) -> None:
            for call in get_calls(worker):
                call()

        run_on_threads(make_calls, self.workers, len(self.workers))


def _by_kv_head(values: Array, kv_heads: int) -> Array:
    return values.reshape(len(values), kv_heads, -1).swapaxes(0, 1)


class _Attention(PyLayer):
    """One layer's attention. The backward pass recomputes the scores, which would fill memory."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, workspace: _Workspace
    ) -> Tensor:
        inputs, arrays = (query, key, value), workspace.arrays
        ctx.workspace = workspace
        ctx.needs_grad = [not tensor.stop_gradient for tensor in inputs]
        for tensor, buffer in zip(inputs, (arrays.queries, *arrays.keys_and_values)):
            workspace.load(tensor, buffer)
        ctx.save_for_backward(_snapshot(arrays.queries), _snapshot(arrays.keys_and_values))
        workspace.run(lambda worker: worker.forward)
        return workspace.to_tensor(arrays.results, len(query))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        workspace, arrays = ctx.workspace, ctx.workspace.arrays
        arrays.queries[:], arrays.keys_and_values[:] = map(as_array, ctx.saved_tensor())
        workspace.load(gradient, arrays.result_grads)
        workspace.run(lambda worker: worker.backward)
        totals, *others = (worker.totals for worker in workspace.workers)
        for other in others:
            totals += other
        return tuple(
            workspace.to_tensor(grad, len(gradient)) if needs_grad else None
            for grad, needs_grad in zip((arrays.results, *totals), ctx.needs_grad)
        )


def _snapshot(values: Array) -> Tensor:
    result, array = empty_tensor(values.shape, values.dtype)
    array[:] = values
    return result


class _Worker:
    """One thread's blocks. That thread binds the calls, since they depend on its cores."""

    def __init__(self, blocks: list[_MaskedBlock], arrays: _Buffers) -> None:
        self._blocks, self._arrays, self._dtype = blocks, arrays, arrays.queries.dtype
        _, self._kv_heads, _, self._dim = arrays.keys_and_values.shape
        max_keys = 2 * self._kv_heads * self._dim * max(len(block.keys) for block in blocks)
        max_scores = max(block.size for block in blocks)
        self._seen = np.empty(max_keys, self._dtype)
        self._kv_grads = np.empty(max_keys, FLOAT32)
        self._scores, self._score_grads = np.empty((2, max_scores), FLOAT32)
        self._rounded = np.empty(max_scores, self._dtype)

    @cached_property
    def totals(self) -> Array:
        """This worker's share of the keys' and the values' gradients."""
        return np.empty(self._arrays.keys_and_values.shape, FLOAT32)

    @cached_property
    def forward(self) -> list[Callable[[], object]]:
        return [call for block in self._blocks for call in self._attend(block)]

    @cached_property
    def backward(self) -> list[Callable[[], object]]:
        calls = (call for block in self._blocks for call in self._attend_backward(block))
        return [partial(self.totals.fill, 0), *calls]

    def _attend(self, block: _MaskedBlock) -> _Calls:
        seen = self._shaped_as_keys(self._seen, block)
        scores = block.as_scores(self._scores)
        weights = self._as_operand(scores, block)
        yield partial(self._arrays.keys_and_values.take, block.keys, 2, seen, "clip")
        for head, (keys, values) in enumerate(zip(*seen)):
            yield from self._score(self._arrays.queries[head, block.rows], keys, block, scores)
            yield bind_softmax(scores, weights)
            yield bind_matmul(weights, values, self._arrays.results[head, block.rows])

    def _attend_backward(self, block: _MaskedBlock) -> _Calls:
        seen = self._shaped_as_keys(self._seen, block)
        kv_grads = self._shaped_as_keys(self._kv_grads, block)
        weights, score_grads = block.as_scores(self._scores), block.as_scores(self._score_grads)
        scale = self._dim**-0.5
        yield partial(self._arrays.keys_and_values.take, block.keys, 2, seen, "clip")
        for head, (keys, values, key_grads, value_grads) in enumerate(zip(*seen, *kv_grads)):
            queries, result_grads, query_grads = (a[head, block.rows] for a in self._arrays[:3])
            yield from self._score(queries, keys, block, weights)
            yield bind_softmax(weights, weights)
            operand = self._as_operand(weights, block)
            yield from _rounding(weights, operand)
            yield bind_matmul(operand.T, result_grads, value_grads)
            yield bind_matmul(result_grads, values.T, score_grads)
            yield onednn.bind_softmax_backward(weights, score_grads)
            operand = self._as_operand(score_grads, block)
            yield from _rounding(score_grads, operand)
            yield bind_matmul(operand, keys, query_grads, scale=scale)
            yield bind_matmul(operand.T, queries, key_grads, scale=scale)
        breaks = np.flatnonzero(np.diff(block.keys) > 1) + 1
        for run, buffer in zip(np.split(block.keys, breaks), np.split(kv_grads, breaks, 2)):
            total = self.totals[:, :, run[0] : run[-1] + 1]
            yield partial(np.add, total, buffer, total)

    def _score(self, queries: Array, keys: Array, block: _MaskedBlock, scores: Array) -> _Calls:
        yield bind_matmul(queries, keys.T, scores, scale=self._dim**-0.5)
        masked = scores[:, len(keys) - block.mask.shape[1] :]
        yield partial(np.add, masked, block.mask, masked)

    def _as_operand(self, scores: Array, block: _MaskedBlock) -> Array:
        return scores if self._dtype == FLOAT32 else block.as_scores(self._rounded)

    def _shaped_as_keys(self, memory: Array, block: _MaskedBlock) -> Array:
        shape = 2, self._kv_heads, len(block.keys), self._dim
        return memory[: math.prod(shape)].reshape(shape)


def _rounding(values: Array, operand: Array) -> _Calls:
    if operand is not values:
        yield onednn.bind_copy(values.ravel(), operand.ravel())


def vision_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute bidirectional attention. Without gradients, MKL does it in cache-sized blocks."""
    if paddle.is_grad_enabled() or not mkl.library():
        return bidirectional_attention(query, key, value)
    length, heads, dim = query.shape
    queries, keys, values = map(as_array, (query, key, value))
    result, attended = empty_tensor(query.shape)
    rows = max(_MIN_VISION_QUERIES, _BLOCK_SCORES // length)
    scores = np.empty((min(rows, length), length), np.float32)
    totals = np.empty((length, heads), np.float32)
    floor = np.full(length, -_SAFE_SCORE, np.float32)
    for head, start in itertools.product(range(heads), range(0, length, rows)):
        block, weights = slice(start, start + rows), scores[: length - start]
        mkl.multiply(queries[block, head], keys[:, head], weights, transposed=True, scale=dim**-0.5)
        if not -_SAFE_SCORE < weights.min() <= weights.max() < _SAFE_SCORE:
            weights -= weights.max(1, keepdims=True)
            np.maximum(weights, floor, out=weights)
        mkl.exponentiate(weights)
        totals[block, head] = np.einsum("ij->i", weights)
        mkl.multiply(weights, values[:, head], attended[block, head])
    attended /= totals[..., None]
    return result
