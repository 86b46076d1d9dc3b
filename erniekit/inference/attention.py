"""Attention for generation: a pass's new positions see their own sequences in the cache."""

from collections.abc import Mapping, Sequence

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from erniekit.inference.in_place import InPlaceAttention
from erniekit.inference.kv_cache import (
    KVCache,
    SequenceSlice,
    attention_groups,
    query_rows,
    written_rows,
)
from erniekit.ops.attention import HIDDEN, Attend, Attention
from erniekit.ops.reference import Ops

# A mask below this is repeated for each key head, since the CPU is slow to broadcast it.
_SMALL_MASK = 1 << 18


def cached_attention(ops: Ops, cache: KVCache, stretches: Sequence[SequenceSlice]) -> Attention:
    return (InPlaceAttention if ops.reads_cache_in_place else _GatheredAttention)(cache, stretches)


class _GatheredAttention:
    """In plain Paddle, which has to copy each group's keys and values out of the cache."""

    def __init__(self, cache: KVCache, stretches: Sequence[SequenceSlice]) -> None:
        self._cache, self._groups = cache, list(attention_groups(stretches))
        shape = cache.shape
        kv_heads = shape.num_key_value_heads
        self._per_head = shape.num_attention_heads // kv_heads
        queries = [query_rows(shape, group.queries).ravel() for group in self._groups]
        self.arrays = {
            "written": written_rows(cache, stretches).ravel(),
            "original": np.argsort(np.concatenate(queries)),
        }
        for number, group in enumerate(self._groups):
            seen = group.seen.repeat(self._per_head)
            arrays = {
                "queries": queries[number],
                "seen": np.tile(seen, kv_heads) if seen.size * seen.max() < _SMALL_MASK else seen,
                "common": cache.rows_of(group.common).ravel(),
                "own": cache.rows_of(group.own).ravel(),
            }
            self.arrays |= {f"{name} {number}": a for name, a in arrays.items() if a.size}

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        masks = []
        for number, group in enumerate(self._groups):
            keys = paddle.arange(len(group.common) + group.own.shape[1])
            seen = tensors[f"seen {number}"].reshape([-1, len(group.queries) * self._per_head, 1])
            masks.append((keys >= seen).astype("float32") * HIDDEN)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._cache.write(layer, tensors["written"], key, value)
            dim = query.shape[-1]
            rows = query.reshape([-1, dim]) * dim**-0.5
            outputs = [
                self._attend(layer, number, rows, mask, tensors)
                for number, mask in enumerate(masks)
            ]
            joined = paddle.concat(outputs) if outputs[1:] else outputs[0]
            attended = functional.embedding(tensors["original"], joined)
            return attended.reshape(query.shape).astype(value.dtype)

        return attend

    def _attend(
        self, layer: int, number: int, rows: Tensor, mask: Tensor, tensors: Mapping[str, Tensor]
    ) -> Tensor:
        query = functional.embedding(tensors[f"queries {number}"], rows)
        heads, dim = self._cache.shape.num_key_value_heads, rows.shape[-1]
        # XPU's matmul does not broadcast, so both operands get the same number of matrices.
        matrices = {"common": heads, "own": heads * len(self._groups[number].queries)}
        scores, values = [], []
        for part, count in matrices.items():
            if (wanted := tensors.get(f"{part} {number}")) is not None:
                key, value = (t.reshape([count, -1, dim]) for t in self._cache.read(layer, wanted))
                asking = query.astype(key.dtype).reshape([count, -1, dim])
                product = paddle.matmul(asking, key, transpose_y=True)
                scores.append(product.reshape([heads, -1, key.shape[1]]))
                values.append(value)
        joined = paddle.concat(scores, 2) if scores[1:] else scores[0]
        weights = functional.softmax(joined.astype("float32") + mask).astype(values[0].dtype)
        parts = weights.split([v.shape[1] for v in values], 2) if scores[1:] else [weights]
        first, *rest = (
            paddle.matmul(part.reshape([v.shape[0], -1, v.shape[1]]), v).reshape([-1, dim])
            for part, v in zip(parts, values)
        )
        return first + rest[0] if rest else first
