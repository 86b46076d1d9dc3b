"""What every kind of attention has in common.

Queries are [positions, heads, dim], and keys and values [positions, key heads, dim]. The result is
shaped as the queries are.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

#: Takes the layer's number, and its queries, keys and values.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

#: Added to the score of a key that a query must not see.
HIDDEN = -1e30


class Layout(NamedTuple):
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
