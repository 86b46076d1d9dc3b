"""A forest's attention in blocks, one key head at a time, so that the scores stay in the cache.

That is hundreds of short calls for each layer, and Python would spend longer on their arguments
than they take. So they are written down once for a batch, on arrays that all layers use in turn.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops.attention import HIDDEN, Attend, AttentionLayout
from erniekit.ops.cpu.arrays import FLOAT32, Array, array_of, blank, dealt, empty, on_threads
from erniekit.ops.cpu.blocks import attention_blocks
from erniekit.ops.cpu.onednn import copy, to_copy, to_multiply, to_softmax, to_softmax_back

_Calls = Iterator[Callable[[], object]]


class _Part(NamedTuple):
    rows: slice
    keys: Array
    #: For the last keys. All queries see those before them.
    mask: Array

    @property
    def size(self) -> int:
        return len(self.mask) * len(self.keys)


class ReplayedAttention:
    """The CPU is its own host, so nothing has to go with the batch."""

    arrays: Mapping[str, Array] = {}

    def __init__(self, layout: AttentionLayout, dtype: np.dtype[Any]) -> None:
        self._layout = until, _, heads, kv_heads = layout
        self._dtype, self._parts, group = dtype, [], heads // kv_heads
        for queries, keys in attention_blocks(until):
            first, last = queries[[0, -1]]
            later = keys[np.append((keys > first) | (until[keys] <= last), True).argmax() :]
            asking = queries.repeat(group)[:, None]
            mask = ((asking < later) | (asking >= until[later])) * np.float32(HIDDEN)
            self._parts.append(_Part(slice(first * group, (last + 1) * group), keys, mask))

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        benches: list[_Bench] = []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if not benches:
                benches.append(_Bench(self._layout, self._parts, query.shape[2], self._dtype))
            return _Attention.apply(query, key, value, benches[0])

        return attend


class _Arrays(NamedTuple):
    """By key head. A query's row is one head of that group, so a block's rows lie together."""

    #: [key heads, positions x heads of a group, dim]
    queries: Array
    above: Array
    #: The forward pass's result, and then the queries' gradient.
    results: Array
    #: [2, key heads, positions, dim]
    keys_and_values: Array


class _Bench:
    """A batch's arrays, and the threads' work on them."""

    def __init__(
        self, layout: AttentionLayout, parts: list[_Part], dim: int, dtype: np.dtype[Any]
    ) -> None:
        until, _, heads, kv_heads = layout
        size = kv_heads, len(until) * heads // kv_heads, dim
        keys = empty((2, kv_heads, len(until), dim), dtype)
        self.arrays = _Arrays(empty(size, dtype), empty(size, dtype), empty(size), keys)
        self.hands = [_Hand(own, self.arrays) for own in dealt(parts, lambda part: part.size)]

    def take(self, tensor: Tensor, place: Array) -> None:
        copy(_swapped(array_of(tensor), len(place)), place.reshape(len(place), len(tensor), -1))

    def give(self, values: Array, length: int) -> Tensor:
        kv_heads, rows, dim = values.shape
        result, own = blank((length, kv_heads * rows // length, dim))
        copy(values.reshape(kv_heads, length, -1), _swapped(own, kv_heads))
        return result

    def work(self, calls_of: Callable[["_Hand"], list[Callable[[], object]]]) -> None:
        def make_calls(hand: _Hand) -> None:
            for call in calls_of(hand):
                call()

        on_threads(make_calls, self.hands, len(self.hands))


def _swapped(values: Array, kv_heads: int) -> Array:
    return values.reshape(len(values), kv_heads, -1).swapaxes(0, 1)


class _Attention(PyLayer):
    """The scores are made again, since they would fill the memory."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, bench: _Bench) -> Tensor:
        inputs, arrays = (query, key, value), bench.arrays
        context.bench, context.wanted = bench, [not own.stop_gradient for own in inputs]
        for tensor, place in zip(inputs, (arrays.queries, *arrays.keys_and_values)):
            bench.take(tensor, place)
        context.save_for_backward(_tensor(arrays.queries), _tensor(arrays.keys_and_values))
        bench.work(lambda hand: hand.forward)
        return bench.give(arrays.results, len(query))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        bench, arrays = context.bench, context.bench.arrays
        arrays.queries[:], arrays.keys_and_values[:] = map(array_of, context.saved_tensor())
        bench.take(gradient, arrays.above)
        bench.work(lambda hand: hand.backward)
        totals, *others = (hand.totals for hand in bench.hands)
        for other in others:
            totals += other
        return tuple(
            bench.give(own, len(gradient)) if wanted else None
            for own, wanted in zip((arrays.results, *totals), context.wanted)
        )


def _tensor(values: Array) -> Tensor:
    result, own = blank(values.shape, values.dtype)
    own[:] = values
    return result


class _Hand:
    """One thread's blocks. That thread writes the calls down, since they depend on its cores."""

    def __init__(self, parts: list[_Part], arrays: _Arrays) -> None:
        self._parts, self._arrays, self._dtype = parts, arrays, arrays.queries.dtype
        _, self._kv_heads, _, self._dim = arrays.keys_and_values.shape
        most_keys = 2 * self._kv_heads * self._dim * max(len(part.keys) for part in parts)
        most_scores = max(part.size for part in parts)
        self._seen, self._found = (np.empty(most_keys, own) for own in (self._dtype, FLOAT32))
        self._scores, self._slopes = np.empty((2, most_scores), FLOAT32)
        self._rounded = np.empty(most_scores, self._dtype)

    @cached_property
    def totals(self) -> Array:
        """Its share of the keys' and the values' gradients."""
        return np.empty(self._arrays.keys_and_values.shape, FLOAT32)

    @cached_property
    def forward(self) -> list[Callable[[], object]]:
        return [call for part in self._parts for call in self._attend(part)]

    @cached_property
    def backward(self) -> list[Callable[[], object]]:
        calls = (call for part in self._parts for call in self._go_back(part))
        return [partial(self.totals.fill, 0), *calls]

    def _attend(self, part: _Part) -> _Calls:
        seen, scores = self._for_keys(self._seen, part), self._for_scores(self._scores, part)
        weights = self._as_operand(scores, part)
        yield partial(self._arrays.keys_and_values.take, part.keys, 2, seen, "clip")
        for head, (keys, values) in enumerate(zip(*seen)):
            yield from self._score(self._arrays.queries[head, part.rows], keys, part, scores)
            yield to_softmax(scores, weights)
            yield to_multiply(weights, values, self._arrays.results[head, part.rows])

    def _go_back(self, part: _Part) -> _Calls:
        seen, found = (self._for_keys(own, part) for own in (self._seen, self._found))
        weights, slopes = (self._for_scores(own, part) for own in (self._scores, self._slopes))
        scale = self._dim**-0.5
        yield partial(self._arrays.keys_and_values.take, part.keys, 2, seen, "clip")
        for head, (keys, values, for_keys, for_values) in enumerate(zip(*seen, *found)):
            queries, above, for_queries = (own[head, part.rows] for own in self._arrays[:3])
            yield from self._score(queries, keys, part, weights)
            yield to_softmax(weights, weights)
            yield from _rounding(weights, operand := self._as_operand(weights, part))
            yield to_multiply(operand.T, above, for_values)
            yield to_multiply(above, values.T, slopes)
            yield to_softmax_back(weights, slopes)
            yield from _rounding(slopes, operand := self._as_operand(slopes, part))
            yield to_multiply(operand, keys, for_queries, scale=scale)
            yield to_multiply(operand.T, queries, for_keys, scale=scale)
        breaks = np.flatnonzero(np.diff(part.keys) > 1) + 1
        for run, own in zip(np.split(part.keys, breaks), np.split(found, breaks, 2)):
            total = self.totals[:, :, run[0] : run[-1] + 1]
            yield partial(np.add, total, own, total)

    def _score(self, queries: Array, keys: Array, part: _Part, scores: Array) -> _Calls:
        yield to_multiply(queries, keys.T, scores, scale=self._dim**-0.5)
        masked = scores[:, len(keys) - part.mask.shape[1] :]
        yield partial(np.add, masked, part.mask, masked)

    def _as_operand(self, scores: Array, part: _Part) -> Array:
        return scores if self._dtype == FLOAT32 else self._for_scores(self._rounded, part)

    def _for_keys(self, memory: Array, part: _Part) -> Array:
        shape = 2, self._kv_heads, len(part.keys), self._dim
        return memory[: math.prod(shape)].reshape(shape)

    def _for_scores(self, memory: Array, part: _Part) -> Array:
        return memory[: part.size].reshape(-1, len(part.keys))


def _rounding(values: Array, operand: Array) -> _Calls:
    if operand is not values:
        yield to_copy(values.ravel(), operand.ravel())
