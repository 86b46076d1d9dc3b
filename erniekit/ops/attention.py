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

#: Takes the layer's number, its queries, keys and values, and then any sinks. Another kind of token
#: mixer passes its own tensors.
Attend = Callable[..., Tensor]

#: Added to the score of a key that a query must not see.
MASKED_SCORE = -1e30
#: The scores in one block of bidirectional attention, over all heads.
BLOCK_SCORES = 1 << 24

#: Numbers of slots in the KV cache, or of positions or rows.
Slots = NDArray[np.int64]
#: In a recurrent layer's table of states, the row that stays zero, from which a sequence begins.
ZERO_STATE = 0


class AttentionShape(NamedTuple):
    """What a back end must know of a layer's attention to lay it out."""

    heads: int
    kv_heads: int
    head_dim: int
    #: A query sees this many keys, with its own. None for full attention.
    window: int | None = None
    #: Whether the layer also passes a logit for each head, which joins the softmax.
    has_sinks: bool = False


class AttentionLayout(NamedTuple):
    """Which positions see which in one batch."""

    #: For each position, the first later position that does not see it.
    visible_until: NDArray[Any]
    #: The length of each pack.
    sizes: list[int]
    shape: AttentionShape

    def depths(self) -> NDArray[np.int64]:
        """Count each position's ancestors. A window goes by that, and not by RoPE's positions."""
        places = np.arange(len(self.visible_until))
        return places - np.sort(self.visible_until).searchsorted(places, "right")


class Attention(Protocol):
    """One batch's attention. It is prepared on the host, in the thread that makes batches."""

    @property
    def arrays(self) -> Mapping[str, NDArray[Any]]:
        """Vectors of integers, which go to the device with the batch."""

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend: ...


class AttentionByLayer:
    """One batch's attention for a model whose layers do not all have the same."""

    def __init__(self, parts: Sequence[Attention], part_of_layer: Sequence[int]) -> None:
        self._parts, self._part_of_layer = parts, part_of_layer
        self.arrays = {
            f"{number} {name}": array
            for number, part in enumerate(parts)
            for name, array in part.arrays.items()
        }

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        attends = [
            part.on_device({name: tensors[f"{number} {name}"] for name in part.arrays})
            for number, part in enumerate(self._parts)
        ]
        return lambda layer, *inputs: attends[self._part_of_layer[layer]](layer, *inputs)


class SequenceSlice(NamedTuple):
    """A sequence's slots up to where this pass takes it. Its last `new` positions are computed."""

    slots: Slots
    new: int
    #: For recurrent layers: the row of their tables with the state before the new positions,
    reads_state: int = ZERO_STATE
    #: and for each row that gets a state, the new position after which it does, from 0.
    writes_states: Mapping[int, int] = {}


class AttentionGroup(NamedTuple):
    """Queries that attend together. Each sees a stretch of `common` followed by `private`."""

    queries: Slots
    #: The slots of a prefix that all of the queries share.
    common: Slots
    #: [queries, keys], padded: each query's further slots.
    private: Slots
    #: For each query, the end of the keys that it sees.
    seen: Slots
    #: Their start, where a window hides the first keys from some of the queries.
    first_seen: Slots | None = None


class KVStore(Protocol):
    """What a back end needs of the KV cache. `kv_attention.KVTables` describes both."""

    def tables(self, layer: int, dtype: str) -> list[Tensor]: ...

    def table_rows(self, slots: Slots) -> Slots: ...


class KVLayout(NamedTuple):
    """Where one pass of generation writes to the KV cache, and which slots its queries see."""

    cache: KVStore
    #: [new positions, KV heads]: the rows of the tables that get the new keys and values.
    written: Slots
    groups: list[AttentionGroup]
    shape: AttentionShape

    def query_rows(self, queries: Slots) -> Slots:
        """Return the queries' rows as [KV heads, queries x group], so no matmul transposes."""
        heads, kv_heads, *_ = self.shape
        rows = queries[:, None] * heads + np.arange(heads).reshape(kv_heads, 1, -1)
        return rows.reshape(kv_heads, -1)


def additive_mask(queries: Tensor, keys: Tensor, visible_until: Tensor) -> Tensor:
    """Return the [queries, keys] mask to add to scores. `visible_until` is that of `keys`."""
    queries = queries.unsqueeze(1)
    is_masked = paddle.logical_or(queries < keys, queries >= visible_until)
    return is_masked.astype("float32") * MASKED_SCORE


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Take the softmax along the last axis. `sinks` is one more column, which is then dropped."""
    if sinks is None:
        return functional.softmax(scores)
    with paddle.amp.auto_cast(False):
        column = paddle.zeros([*scores.shape[:-1], 1]) + sinks.astype("float32")
        weights = functional.softmax(paddle.concat([scores, column], -1))
    return weights.split([scores.shape[-1], 1], -1)[0]


def attend_by_group(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """Compute grouped-query attention. `key` and `value` are [KV heads, keys, dim].

    The heads of a group become more rows of one matrix, because XPU's matmul does not broadcast one
    batched operand over another.
    """
    (length, heads, dim), kv_heads = query.shape, key.shape[0]
    rows = by_head(query * dim**-0.5).reshape([kv_heads, -1, dim])
    scores = paddle.matmul(rows, key, transpose_y=True).astype("float32")
    by_query = scores.reshape([heads, length, -1]) + mask
    weights = softmax_with_sinks(by_query, None if sinks is None else sinks.reshape([-1, 1, 1]))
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
