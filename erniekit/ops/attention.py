"""The interface of attention, and its building blocks in plain Paddle.

Queries are [positions, heads, dim], keys and values [positions, KV heads, dim]. The result has the
shape of the queries.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.nn import functional

#: Takes the layer's number, and its queries, keys and values.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

#: Added to the score of a key that a query must not see.
MASKED_SCORE = -1e30
#: The scores in one block of bidirectional attention, over all heads.
BLOCK_SCORES = 1 << 24

#: Numbers of slots in the KV cache, or of positions or rows.
Slots = NDArray[np.int64]


class AttentionLayout(NamedTuple):
    """Which positions see which in one batch."""

    #: For each position, the first later position that does not see it.
    visible_until: NDArray[Any]
    #: The length of each pack.
    sizes: list[int]
    heads: int
    kv_heads: int


class Attention(Protocol):
    """One batch's attention. It is prepared on the host, in the thread that makes batches."""

    @property
    def arrays(self) -> Mapping[str, NDArray[Any]]:
        """Vectors of integers, which go to the device with the batch."""

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend: ...


class AttentionGroup(NamedTuple):
    """Queries that attend together. Each sees a leading part of `common` followed by `private`."""

    queries: Slots
    #: The slots of a prefix that all of the queries share.
    common: Slots
    #: [queries, keys], padded: each query's further slots.
    private: Slots
    #: How many keys each query sees.
    seen: Slots


class KVTables(Protocol):
    """What a back end needs of the KV cache. `inference.kv_cache.KVCache` describes both."""

    def tables(self, layer: int, dtype: str) -> list[Tensor]: ...

    def table_rows(self, slots: Slots) -> Slots: ...


class KVLayout(NamedTuple):
    """Where one pass of generation writes to the KV cache, and which slots its queries see."""

    cache: KVTables
    #: [new positions, KV heads]: the rows of the tables that get the new keys and values.
    written: Slots
    groups: list[AttentionGroup]
    heads: int
    kv_heads: int
    head_dim: int

    def query_rows(self, queries: Slots) -> Slots:
        """Return the queries' rows as [KV heads, queries x group], so no matmul transposes."""
        heads = np.arange(self.heads).reshape(self.kv_heads, 1, -1)
        return (queries[:, None] * self.heads + heads).reshape(self.kv_heads, -1)


def additive_mask(queries: Tensor, keys: Tensor, visible_until: Tensor) -> Tensor:
    """Return the [queries, keys] mask to add to scores. `visible_until` is that of `keys`."""
    queries = queries.unsqueeze(1)
    is_masked = paddle.logical_or(queries < keys, queries >= visible_until)
    return is_masked.astype("float32") * MASKED_SCORE


def attend_by_group(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Compute grouped-query attention. `key` and `value` are [KV heads, keys, dim].

    The heads of a group become more rows of one matrix, because XPU's matmul does not broadcast one
    batched operand over another.
    """
    (length, heads, dim), kv_heads = query.shape, key.shape[0]
    rows = by_head(query * dim**-0.5).reshape([kv_heads, -1, dim])
    scores = paddle.matmul(rows, key, transpose_y=True).astype("float32")
    weights = functional.softmax(scores.reshape([heads, length, -1]) + mask)
    attended = paddle.matmul(weights.reshape(scores.shape).astype(value.dtype), value)
    return by_head(attended.reshape([heads, length, dim]))


def by_head(tensor: Tensor) -> Tensor:
    """Swap [positions, heads, dim] and [heads, positions, dim]."""
    return tensor.transpose([1, 0, 2])


def only_needed(grads: Sequence[Tensor], needs_grad: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Replace the gradients of frozen inputs with None, as a `PyLayer` must."""
    return tuple(grad if is_needed else None for grad, is_needed in zip(grads, needs_grad))


def bidirectional_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute a vision encoder's attention, in which every patch of a grid sees every other.

    A page has 11,000 patches, whose scores would take 7 GiB a layer. So they are computed for a
    block of queries at a time, and once more in the backward pass.
    """
    scaled = query * query.shape[-1] ** -0.5
    return by_head(_BidirectionalAttention.apply(by_head(scaled), by_head(key), by_head(value)))


class _BidirectionalAttention(PyLayer):
    """Attention in blocks on [heads, patches, dim], whose queries are scaled already."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.needs_grad = [not part.stop_gradient for part in (query, key, value)]
        # Gradient checkpointing would lose the strides of a view that is saved.
        query, key, value = (part.contiguous() for part in (query, key, value))
        blocks = (_weights(query[:, rows], key).astype(value.dtype) for rows in _blocks(query))
        attended = paddle.concat([paddle.matmul(weights, value) for weights in blocks], 1)
        ctx.save_for_backward(query, key, value)
        return attended

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensor()
        query_grads = []
        key_grad, value_grad = paddle.zeros(key.shape), paddle.zeros(value.shape)
        for rows in _blocks(query):
            queries, result_grad = query[:, rows], gradient[:, rows]
            weights = _weights(queries, key)
            value_grad += _sum_over_queries(weights.astype(value.dtype), result_grad)
            score_grads = paddle.matmul(result_grad, value, transpose_y=True)
            score_grads = score_grads.astype("float32") * weights
            score_grads = score_grads - weights * score_grads.sum(-1, keepdim=True)
            score_grads = score_grads.astype(key.dtype)
            query_grads.append(paddle.matmul(score_grads, key))
            key_grad += _sum_over_queries(score_grads, queries)
        query_grad = paddle.concat(query_grads, 1)
        grads = query_grad, key_grad.astype(key.dtype), value_grad.astype(value.dtype)
        return only_needed(grads, ctx.needs_grad)


def _blocks(query: Tensor) -> Iterator[slice]:
    heads, length, _ = query.shape
    rows = max(1, BLOCK_SCORES // (heads * length))
    return (slice(start, start + rows) for start in range(0, length, rows))


def _weights(query: Tensor, key: Tensor) -> Tensor:
    return functional.softmax(paddle.matmul(query, key, transpose_y=True).astype("float32"))


def _sum_over_queries(by_query: Tensor, rows: Tensor) -> Tensor:
    return paddle.matmul(by_query, rows, transpose_x=True).astype("float32")
