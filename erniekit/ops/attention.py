"""Attention over a forest: by blocks on the CPU, by FlashMask or a dense mask elsewhere.

All take and return matrices with a row for each head of each position: [positions x heads, dim].
Queries arrive already divided by the root of dim.
"""

from typing import Any, Protocol

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

from erniekit.data.batches.forest import dense_mask
from erniekit.models.shape import Architecture
from erniekit.ops.cpu.blocks import attention_blocks

_HIDDEN = np.float32(-1e30)


class Attention(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


def attention_path(place: Any, dtype: Any, head_dim: int) -> str:
    """`blocks`, `flashmask` or `dense`."""
    if place.is_cpu_place():
        return "blocks"
    has_kernel = paddle.base.core._get_all_register_op_kernels("phi").get("flashmask_attention")
    is_capable = place.is_xpu_place() or (
        place.is_gpu_place() and paddle.device.cuda.get_device_capability()[0] >= 8
    )
    is_half = dtype in (paddle.float16, paddle.bfloat16)
    fits = head_dim % 8 == 0 and head_dim <= 256
    return "flashmask" if has_kernel and is_capable and is_half and fits else "dense"


class BlockAttention:
    """Gathers rows once so that each block is contiguous, and never repeats grouped heads."""

    def __init__(self, shape: Architecture, visible_until: NDArray[Any]) -> None:
        self._kv_heads = kv_heads = shape.kv_heads
        group = shape.heads // kv_heads
        # Largest first, so that each block's scores fit in memory that an earlier one freed.
        blocks = sorted(attention_blocks(visible_until), key=lambda block: -block.sees.size)
        heads = np.arange(shape.heads).reshape(kv_heads, group, 1)
        query_rows = [(block.queries * shape.heads + heads).ravel() for block in blocks]
        key_rows = [(b.keys * kv_heads + np.arange(kv_heads)[:, None]).ravel() for b in blocks]
        self._query_sizes = list(map(len, query_rows))
        self._key_sizes = list(map(len, key_rows))
        self._query_rows = paddle.to_tensor(np.concatenate(query_rows))
        self._original_rows = paddle.argsort(self._query_rows)
        self._key_rows = paddle.to_tensor(np.concatenate(key_rows))
        self._masks = [
            paddle.to_tensor(np.tile(np.where(block.sees, np.float32(0), _HIDDEN), (group, 1)))
            for block in blocks
        ]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dim = query.shape[-1]
        queries = paddle.gather(query, self._query_rows).split(self._query_sizes)
        keys = paddle.gather(key, self._key_rows).split(self._key_sizes)
        values = paddle.gather(value, self._key_rows).split(self._key_sizes)
        outputs = []
        for mask, *parts in zip(self._masks, queries, keys, values):
            query, key, value = (part.reshape([self._kv_heads, -1, dim]) for part in parts)
            outputs.append(_attend(query, key, value, mask).reshape([-1, dim]))
        return paddle.gather(paddle.concat(outputs), self._original_rows)


class DenseAttention:
    """The whole square of each pack, with operations that every device has."""

    def __init__(self, shape: Architecture, visible_until: NDArray[Any], sizes: list[int]) -> None:
        self._shape, self._sizes = shape, sizes
        self._masks = [
            paddle.to_tensor(np.where(dense_mask(pack[None] - start)[0], np.float32(0), _HIDDEN))
            for start, pack in zip(
                np.cumsum([0, *sizes]), np.split(visible_until, np.cumsum(sizes)[:-1])
            )
        ]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        packs = (
            _by_kv_head(tensor, self._shape, sum(self._sizes)).split(self._sizes, axis=2)
            for tensor in (query, key, value)
        )
        outputs = list(map(_attend, *packs, self._masks))
        return _by_position(paddle.concat(outputs, axis=2))


class FlashMaskAttention:
    def __init__(self, shape: Architecture, visible_until: NDArray[Any]) -> None:
        self._shape = shape
        self._vector = paddle.to_tensor(visible_until.astype(np.int32).reshape(1, 1, -1, 1))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        length, dim = self._vector.shape[2], self._shape.head_dim
        # The kernel divides by the root of dim itself.
        parts = (query * dim**0.5, key, value)
        query, key, value = (p.astype(value.dtype).reshape([1, length, -1, dim]) for p in parts)
        output = functional.flashmask_attention(query, key, value, self._vector, causal=True)
        return output.reshape([-1, dim])


class CachedAttention:
    """For generation: new positions see everything before them, whose keys and values are kept."""

    def __init__(self, shape: Architecture) -> None:
        self._shape = shape
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        new = key.shape[0] // self._shape.kv_heads
        query, key, value = (_by_kv_head(part, self._shape, new) for part in (query, key, value))
        if layer in self._cache:
            key, value = (paddle.concat(pair, 2) for pair in zip(self._cache[layer], (key, value)))
        self._cache[layer] = key, value
        total = key.shape[2]
        mask = paddle.triu(paddle.full([new, total], float(_HIDDEN)), total - new + 1)
        return _by_position(_attend(query, key, value, mask))


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """The heads of a group become more rows of one matrix: XPU's matmul does not broadcast."""
    rows, key, value = (p.reshape([p.shape[0], -1, p.shape[-1]]) for p in (query, key, value))
    scores = paddle.matmul(rows, key, transpose_y=True).astype("float32")
    weights = functional.softmax(scores.reshape([*query.shape[:-1], -1]) + mask)
    weights = weights.reshape(scores.shape).astype(value.dtype)
    return paddle.matmul(weights, value).reshape(query.shape)


def _by_kv_head(rows: Tensor, shape: Architecture, length: int) -> Tensor:
    """To [kv_heads, heads in the group, positions, dim]."""
    return rows.reshape([length, shape.kv_heads, -1, shape.head_dim]).transpose([1, 2, 0, 3])


def _by_position(grouped: Tensor) -> Tensor:
    return grouped.transpose([2, 0, 1, 3]).reshape([-1, grouped.shape[-1]])
