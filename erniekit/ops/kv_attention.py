"""Attention for generation: a pass's new positions attend to their sequences in the KV cache."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from erniekit.ops.attention import (
    MASKED_SCORE,
    Attend,
    Attention,
    AttentionGroup,
    AttentionShape,
    KVLayout,
    SequenceSlice,
    Slots,
    softmax_with_sinks,
)
from erniekit.ops.fused import dtype_name, has_kernels
from erniekit.ops.reference import Ops

# A mask below this is repeated for each KV head, since the CPU is slow to broadcast it.
_SMALL_MASK = 1 << 18
# A group costs about as much in calls as this many keys do in copying.
_WORTH_A_GROUP = 512
_MAX_QUERIES = 128


class KVTables:
    """The keys and values of the attention layers of one shape, with a slot for each token."""

    def __init__(self, shape: AttentionShape) -> None:
        self.shape, self._capacity = shape, 0
        #: For each layer, keys and values as [KV heads x slots, dim].
        self._tables: dict[int, list[Tensor]] = {}

    def grow(self, capacity: int) -> None:
        more, self._capacity = capacity - self._capacity, capacity
        _, heads, dim, *_ = self.shape
        for tables in self._tables.values():
            for number, table in enumerate(tables):
                room = paddle.empty([heads, more, dim], table.dtype)
                joined = paddle.concat([table.reshape([heads, -1, dim]), room], 1)
                tables[number] = joined.reshape([-1, dim])

    def prepare(self, ops: Ops, sequences: Sequence[SequenceSlice]) -> Attention:
        """Prepare one pass's attention: the back end's own if it has one, else the portable one."""
        written = self.table_rows(np.concatenate([s.slots[-s.new :] for s in sequences])).T
        groups = list(_attention_groups(sequences, self.shape.window))
        layout = KVLayout(self, written, groups, self.shape)
        return ops.kv_attention(layout) or _GatheredAttention(self, layout)

    def table_rows(self, slots: Slots) -> Slots:
        """Return the rows of the tables that hold these slots, as [KV heads, ...]."""
        return np.add.outer(np.arange(self.shape.kv_heads) * self._capacity, slots)

    def tables(self, layer: int, dtype: str) -> list[Tensor]:
        """Return a layer's keys and values, which are allocated at their first use."""
        if layer not in self._tables:
            # XPU2 scatters only float32. Paddle would move the whole table to the host to do it.
            dtype = dtype if _can_scatter(paddle.get_device(), dtype) else "float32"
            shape = [self.shape.kv_heads * self._capacity, self.shape.head_dim]
            self._tables[layer] = [paddle.empty(shape, dtype) for _ in range(2)]
        return self._tables[layer]

    def write(self, layer: int, rows: Tensor, key: Tensor, value: Tensor) -> None:
        for table, new in zip(self.tables(layer, dtype_name(value)), (key, value)):
            paddle.scatter_(table, rows, new.reshape([-1, new.shape[-1]]).astype(table.dtype))

    def read(self, layer: int, rows: Tensor) -> list[Tensor]:
        """Gather keys and values, as [rows, dim]. On the CPU, `gather` would use one thread."""
        return [functional.embedding(rows, table) for table in self._tables[layer]]


@functools.cache
def _can_scatter(device: str, dtype: str) -> bool:
    return dtype == "float32" or has_kernels(device, ["scatter"], dtype)


def _attention_groups(
    sequences: Sequence[SequenceSlice], window: int | None
) -> Iterator[AttentionGroup]:
    """Group a pass's queries: a prefill in chunks, and decoding sequences by shared prefix.

    Sequences that decode behind one prefix read it once, in one matmul for all of them.
    """
    decoding = {}
    first = 0
    for slots, new, *_ in sequences:
        if new == 1:
            decoding[first] = slots[-window:] if window else slots
        else:
            for start in range(0, new, _MAX_QUERIES):
                places = np.arange(start, min(start + _MAX_QUERIES, new))
                yield _prefill_group(first + places, slots, len(slots) - new + 1 + places, window)
        first += new
    while decoding:
        common = _best_prefix(list(decoding.values()))
        members = [
            q for q, slots in decoding.items() if np.array_equal(slots[: len(common)], common)
        ]
        yield from _by_length({query: decoding.pop(query) for query in members}, common)


def _prefill_group(queries: Slots, slots: Slots, seen: Slots, window: int | None) -> AttentionGroup:
    no_slots = np.empty((0, 0), np.int64)
    if not window or seen[-1] <= window:
        return AttentionGroup(queries, slots[: seen[-1]], no_slots, seen)
    first_seen = np.maximum(seen - window, 0)
    start = first_seen[0]
    return AttentionGroup(
        queries, slots[start : seen[-1]], no_slots, seen - start, first_seen - start
    )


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

    def __init__(self, cache: KVTables, layout: KVLayout) -> None:
        self._cache, self._groups = cache, layout.groups
        heads, kv_heads, *_ = layout.shape
        self._per_head = heads // kv_heads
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
            if group.first_seen is not None:
                arrays["first_seen"] = group.first_seen.repeat(self._per_head)
            self.arrays |= {f"{name} {number}": a for name, a in arrays.items() if a.size}

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        masks = []
        for number, group in enumerate(self._groups):
            keys = paddle.arange(len(group.common) + group.private.shape[1])
            seen = tensors[f"seen {number}"].reshape([-1, len(group.queries) * self._per_head, 1])
            masks.append((keys >= seen).astype("float32") * MASKED_SCORE)
            if group.first_seen is not None:
                is_too_far = keys < tensors[f"first_seen {number}"].reshape([1, -1, 1])
                masks[-1] = masks[-1] + is_too_far.astype("float32") * MASKED_SCORE

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
        ) -> Tensor:
            self._cache.write(layer, tensors["written"], key, value)
            dim = query.shape[-1]
            rows = query.reshape([-1, dim]) * dim**-0.5
            outputs = [
                self._attend(layer, number, rows, mask, sinks, tensors)
                for number, mask in enumerate(masks)
            ]
            joined = paddle.concat(outputs) if len(outputs) > 1 else outputs[0]
            attended = functional.embedding(tensors["original"], joined)
            return attended.reshape(query.shape).astype(value.dtype)

        return attend

    def _attend(
        self,
        layer: int,
        number: int,
        rows: Tensor,
        mask: Tensor,
        sinks: Tensor | None,
        tensors: Mapping[str, Tensor],
    ) -> Tensor:
        query = functional.embedding(tensors[f"queries {number}"], rows)
        heads, dim = self._cache.shape.kv_heads, rows.shape[-1]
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
        scores_by_head = joined.astype("float32") + mask
        if sinks is not None:  # A KV head's rows are its query heads, for each query in turn.
            sinks = sinks.reshape([heads, 1, -1, 1])
            scores_by_head = scores_by_head.reshape([heads, -1, self._per_head, joined.shape[2]])
        weights = softmax_with_sinks(scores_by_head, sinks).astype(values[0].dtype)
        if sinks is not None:
            weights = weights.reshape(joined.shape)
        parts = weights.split([v.shape[1] for v in values], 2) if len(scores) > 1 else [weights]
        first, *rest = (
            paddle.matmul(part.reshape([v.shape[0], -1, v.shape[1]]), v).reshape([-1, dim])
            for part, v in zip(parts, values)
        )
        return first + rest[0] if rest else first
