"""Attention for generation: a pass's new positions attend to their sequences in the KV cache."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from erniekit.inference.kv_cache import KVCache, SequenceSlice
from erniekit.ops.attention import MASKED_SCORE, Attend, Attention, AttentionGroup, KVLayout, Slots
from erniekit.ops.reference import Ops

# A mask below this is repeated for each KV head, since the CPU is slow to broadcast it.
_SMALL_MASK = 1 << 18
# A group costs about as much in calls as this many keys do in copying.
_WORTH_A_GROUP = 512
_MAX_QUERIES = 128


def cached_attention(ops: Ops, cache: KVCache, sequences: Sequence[SequenceSlice]) -> Attention:
    """Prepare one pass's attention: the back end's own if it has one, else the portable one."""
    written = cache.table_rows(np.concatenate([slots[-new:] for slots, new in sequences])).T
    heads = cache.config.num_attention_heads, cache.config.num_key_value_heads
    groups = list(_attention_groups(sequences))
    layout = KVLayout(cache, written, groups, *heads, cache.config.head_dim)
    return ops.kv_attention(layout) or _GatheredAttention(cache, layout)


def _attention_groups(sequences: Sequence[SequenceSlice]) -> Iterator[AttentionGroup]:
    """Group a pass's queries: a prefill in chunks, and decoding sequences by shared prefix.

    Sequences that decode behind one prefix read it once, in one matmul for all of them.
    """
    decoding = {}
    first = 0
    for slots, new in sequences:
        if new == 1:
            decoding[first] = slots
        else:
            for start in range(0, new, _MAX_QUERIES):
                places = np.arange(start, min(start + _MAX_QUERIES, new))
                seen = len(slots) - new + 1 + places
                no_slots = np.empty((0, 0), np.int64)
                yield AttentionGroup(first + places, slots[: seen[-1]], no_slots, seen)
        first += new
    while decoding:
        common = _best_prefix(list(decoding.values()))
        members = [
            q for q, slots in decoding.items() if np.array_equal(slots[: len(common)], common)
        ]
        yield from _by_length({query: decoding.pop(query) for query in members}, common)


def _best_prefix(sequences: list[Slots]) -> Slots:
    """Return the shared prefix that saves the most reading, or an empty one if none is worth it."""
    slots = np.concatenate(sequences)
    depths = np.concatenate([np.arange(1, len(sequence) + 1) for sequence in sequences])
    savings = depths * (np.bincount(slots)[slots] - 1)
    best = int(savings.argmax())
    length = depths[best] if savings[best] >= _WORTH_A_GROUP else 0
    return slots[best + 1 - length : best + 1]


def _by_length(sequences: dict[int, Slots], common: Slots) -> Iterator[AttentionGroup]:
    """Group by length. Short sequences leave a long one's group where padding would cost more."""
    queries = np.array(sorted(sequences, key=lambda query: -len(sequences[query])))
    lengths = np.array([len(sequences[query]) for query in queries])
    bounds = [0]
    for number, length in enumerate(lengths):
        if (lengths[bounds[-1]] - length) * (len(lengths) - number) > 2 * _WORTH_A_GROUP:
            bounds.append(number)
    for start, end in itertools.pairwise([*bounds, len(queries)]):
        private = np.empty((end - start, lengths[start] - len(common)), np.int64)
        for row, query in zip(private, queries[start:end]):
            slots = sequences[query]
            # Padding repeats a slot of its own. Another's may not be finite, and 0 x inf is NaN.
            row[:] = slots[-1]
            row[: len(slots) - len(common)] = slots[len(common) :]
        yield AttentionGroup(queries[start:end], common, private, lengths[start:end])


class _GatheredAttention:
    """Attention in plain Paddle, which must copy each group's keys and values out of the cache."""

    def __init__(self, cache: KVCache, layout: KVLayout) -> None:
        self._cache, self._groups = cache, layout.groups
        kv_heads = layout.kv_heads
        self._per_head = layout.heads // kv_heads
        queries = [layout.query_rows(group.queries).ravel() for group in self._groups]
        self.arrays = {
            "written": layout.written.ravel(),
            "original": np.argsort(np.concatenate(queries)),
        }
        for number, group in enumerate(self._groups):
            seen = group.seen.repeat(self._per_head)
            arrays = {
                "queries": queries[number],
                "seen": np.tile(seen, kv_heads) if seen.size * seen.max() < _SMALL_MASK else seen,
                "common": cache.table_rows(group.common).ravel(),
                "private": cache.table_rows(group.private).ravel(),
            }
            self.arrays |= {f"{name} {number}": a for name, a in arrays.items() if a.size}

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        masks = []
        for number, group in enumerate(self._groups):
            keys = paddle.arange(len(group.common) + group.private.shape[1])
            seen = tensors[f"seen {number}"].reshape([-1, len(group.queries) * self._per_head, 1])
            masks.append((keys >= seen).astype("float32") * MASKED_SCORE)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._cache.write(layer, tensors["written"], key, value)
            dim = query.shape[-1]
            rows = query.reshape([-1, dim]) * dim**-0.5
            outputs = [
                self._attend(layer, number, rows, mask, tensors)
                for number, mask in enumerate(masks)
            ]
            joined = paddle.concat(outputs) if len(outputs) > 1 else outputs[0]
            attended = functional.embedding(tensors["original"], joined)
            return attended.reshape(query.shape).astype(value.dtype)

        return attend

    def _attend(
        self, layer: int, number: int, rows: Tensor, mask: Tensor, tensors: Mapping[str, Tensor]
    ) -> Tensor:
        query = functional.embedding(tensors[f"queries {number}"], rows)
        heads, dim = self._cache.config.num_key_value_heads, rows.shape[-1]
        # XPU's matmul does not broadcast, so both operands get the same number of matrices.
        matrices = {"common": heads, "private": heads * len(self._groups[number].queries)}
        scores, values = [], []
        for part, count in matrices.items():
            table_rows = tensors.get(f"{part} {number}")
            if table_rows is not None:
                key, value = (
                    t.reshape([count, -1, dim]) for t in self._cache.read(layer, table_rows)
                )
                queries = query.astype(key.dtype).reshape([count, -1, dim])
                product = paddle.matmul(queries, key, transpose_y=True)
                scores.append(product.reshape([heads, -1, key.shape[1]]))
                values.append(value)
        joined = paddle.concat(scores, 2) if len(scores) > 1 else scores[0]
        weights = functional.softmax(joined.astype("float32") + mask).astype(values[0].dtype)
        parts = weights.split([v.shape[1] for v in values], 2) if len(scores) > 1 else [weights]
        first, *rest = (
            paddle.matmul(part.reshape([v.shape[0], -1, v.shape[1]]), v).reshape([-1, dim])
            for part, v in zip(parts, values)
        )
        return first + rest[0] if rest else first
