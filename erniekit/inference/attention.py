"""Attention for generation: a pass's new positions see their own sequences in the cache."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from erniekit.inference.cache import Cache, Slots
from erniekit.ops.attention import HIDDEN, Attend

# A group costs about as much in calls as this many keys do in copying.
_WORTH_A_GROUP = 512
_MOST_QUERIES = 128
# A mask below this is repeated for each key head, since the CPU is slow to broadcast it.
_SMALL_MASK = 1 << 18


class Stretch(NamedTuple):
    """A sequence up to where this pass takes it. Its last `new` positions are computed."""

    slots: Slots
    new: int


class _Group(NamedTuple):
    """Queries that attend together. Each sees a leading part of `common` followed by its `own`."""

    queries: Slots
    common: Slots
    #: [queries, keys], padded.
    own: Slots
    seen: Slots


class CachedAttention:
    """Rows that decode behind one prefix read it once, in one product for all of them."""

    def __init__(self, cache: Cache, stretches: Sequence[Stretch]) -> None:
        self._cache, self._groups = cache, list(_groups(stretches))
        shape = cache.shape
        heads = np.arange(shape.num_attention_heads).reshape(shape.num_key_value_heads, 1, -1)
        self._per_head = heads.shape[-1]
        # By key head, then query, then head. So neither kind of product needs a transpose.
        queries = [(g.queries[:, None] * heads.size + heads).ravel() for g in self._groups]
        written = np.concatenate([slots[-new:] for slots, new in stretches])
        self.arrays = {
            "written": cache.rows_of(written).T.ravel(),
            "original": np.argsort(np.concatenate(queries)),
        }
        for number, group in enumerate(self._groups):
            seen = group.seen.repeat(self._per_head)
            arrays = {
                "queries": queries[number],
                "seen": np.tile(seen, len(heads)) if seen.size * seen.max() < _SMALL_MASK else seen,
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


def _groups(stretches: Sequence[Stretch]) -> Iterator[_Group]:
    decoding, first = {}, 0
    for slots, new in stretches:
        if new == 1:
            decoding[first] = slots
        for start in range(0, new, _MOST_QUERIES) if new > 1 else ():
            places = np.arange(start, min(start + _MOST_QUERIES, new))
            seen = len(slots) - new + 1 + places
            yield _Group(first + places, slots[: seen[-1]], np.empty((0, 0), np.int64), seen)
        first += new
    while decoding:
        common = _best_prefix(list(decoding.values()))
        members = [
            q for q, slots in decoding.items() if np.array_equal(slots[: len(common)], common)
        ]
        yield from _by_length({query: decoding.pop(query) for query in members}, common)


def _best_prefix(sequences: list[Slots]) -> Slots:
    """The one that saves the most reading, or an empty one if none is worth it."""
    slots = np.concatenate(sequences)
    depths = np.concatenate([np.arange(1, len(one) + 1) for one in sequences])
    savings = depths * (np.bincount(slots)[slots] - 1)
    best = int(savings.argmax())
    length = depths[best] if savings[best] >= _WORTH_A_GROUP else 0
    return slots[best + 1 - length : best + 1]


def _by_length(sequences: dict[int, Slots], common: Slots) -> Iterator[_Group]:
    """Short rows leave the group of a long one where its padding would cost more."""
    queries = np.array(sorted(sequences, key=lambda query: -len(sequences[query])))
    lengths = np.array([len(sequences[query]) for query in queries])
    bounds = [0]
    for number, length in enumerate(lengths):
        if (lengths[bounds[-1]] - length) * (len(lengths) - number) > 2 * _WORTH_A_GROUP:
            bounds.append(number)
    for start, end in itertools.pairwise([*bounds, len(queries)]):
        own = np.empty((end - start, lengths[start] - len(common)), np.int64)
        for row, query in zip(own, queries[start:end]):
            slots = sequences[query]
            # Padding repeats a slot of its own. Another's may not be finite, and 0 x inf is NaN.
            row[:], row[: len(slots) - len(common)] = slots[-1], slots[len(common) :]
        yield _Group(queries[start:end], common, own, lengths[start:end])
