"""The interface of attention, and the bidirectional attention of vision encoders."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.nn import functional

# WAS-MODULE-DOC What every kind of attention has in common.
#
# Queries are [positions, heads, dim], keys and values [positions, key heads, dim]. The result is
# shaped as the queries are.


#: Takes the layer's number, and its queries, keys and values.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

#: Added to the score of a key that a query must not see.
HIDDEN = -1e30


class AttentionLayout(NamedTuple):
    """Who sees whom in one batch."""

    visible_until: NDArray[Any]
    sizes: list[int]
    heads: int
    kv_heads: int


class Attention(Protocol):
    """One batch's attention. It is worked out on the host, in the thread that makes batches."""

    @property
    def arrays(self) -> Mapping[str, NDArray[Any]]:
        """Vectors of integers, which go to the device with the batch."""

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend: ...


def mask_of(queries: Tensor, keys: Tensor, visible_until: Tensor) -> Tensor:
    """[queries, keys], to be added to scores. `visible_until` has a value for each of `keys`."""
    queries = queries.unsqueeze(1)
    return paddle.logical_or(queries < keys, queries >= visible_until).astype("float32") * HIDDEN


def attend_by_group(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Plain attention. `key` and `value` are [key heads, keys, dim], as `by_head` gives them.

    The heads of a group become more rows of one matrix, because XPU's matmul does not broadcast
    one batched operand over another.
    """
    (length, heads, dim), kv_heads = query.shape, key.shape[0]
    rows = by_head(query * dim**-0.5).reshape([kv_heads, -1, dim])
    scores = paddle.matmul(rows, key, transpose_y=True).astype("float32")
    weights = functional.softmax(scores.reshape([heads, length, -1]) + mask)
    attended = paddle.matmul(weights.reshape(scores.shape).astype(value.dtype), value)
    return attended.reshape([heads, length, dim]).transpose([1, 0, 2])


def by_head(tensor: Tensor) -> Tensor:
    return tensor.transpose([1, 0, 2])


# WAS-MODULE-DOC A tower's attention, in which every patch of a grid sees every other.
#
# A page has 11,000 patches, whose scores would take 7 GiB a layer. So they are made for a block of
# queries at a time, and once more in the backward pass.


#: In a block, over all heads.
BLOCK_SCORES = 1 << 24


class BidirectionalAttention(PyLayer):
    """On [heads, patches, dim]. The queries are scaled already."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context.wanted = [not part.stop_gradient for part in (query, key, value)]
        # `recompute` would lose the strides of a view that is saved.
        query, key, value = (part.contiguous() for part in (query, key, value))
        blocks = (_weights(query[:, rows], key).astype(value.dtype) for rows in _blocks(query))
        attended = paddle.concat([paddle.matmul(weights, value) for weights in blocks], 1)
        context.save_for_backward(query, key, value)
        return attended

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = context.saved_tensor()
        for_queries, for_key, for_value = [], paddle.zeros(key.shape), paddle.zeros(value.shape)
        for rows in _blocks(query):
            asking, above = query[:, rows], gradient[:, rows]
            weights = _weights(asking, key)
            for_value += _summed(weights.astype(value.dtype), above)
            slopes = paddle.matmul(above, value, transpose_y=True).astype("float32") * weights
            slopes = (slopes - weights * slopes.sum(-1, keepdim=True)).astype(key.dtype)
            for_queries.append(paddle.matmul(slopes, key))
            for_key += _summed(slopes, asking)
        found = (
            paddle.concat(for_queries, 1),
            for_key.astype(key.dtype),
            for_value.astype(value.dtype),
        )
        return tuple(part if is_wanted else None for part, is_wanted in zip(found, context.wanted))


def _blocks(query: Tensor) -> Iterator[slice]:
    heads, length, _ = query.shape
    rows = max(1, BLOCK_SCORES // (heads * length))
    return (slice(start, start + rows) for start in range(0, length, rows))


def _weights(query: Tensor, key: Tensor) -> Tensor:
    return functional.softmax(paddle.matmul(query, key, transpose_y=True).astype("float32"))


def _summed(by_query: Tensor, rows: Tensor) -> Tensor:
    return paddle.matmul(by_query, rows, transpose_x=True).astype("float32")
