"""A tower's attention, in which every patch of a grid sees every other.

A page has 11,000 patches, whose scores would take 7 GiB a layer. So they are made for a block of
queries at a time, and once more in the backward pass.
"""

from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.nn import functional

#: In a block, over all heads.
BLOCK_SCORES = 1 << 24


class TwoWay(PyLayer):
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
