"""A frozen tower on the CPU: images side by side, and attention in blocks that stay in cache."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from erniekit.ops.cpu import mkl
from erniekit.ops.cpu.arrays import array_of, blank, most_workers, on_threads

_BLOCK_SCORES, _FEWEST_QUERIES = 1 << 19, 128
# Within this, exp needs no shift: it neither overflows nor gives denormal numbers, which are slow.
_SAFE_SCORE = 60
_PATCHES_AT_ONCE = 8192


def side_by_side(
    compute: Callable[[Any], Tensor], jobs: Sequence[Any], sizes: Sequence[int], *, steady: bool
) -> list[Tensor]:
    """How many cores a job gets changes its rounding. Where `steady`, only its size decides."""
    by_crowd: dict[int, list[int]] = defaultdict(list)
    for number, size in enumerate(sizes):
        by_crowd[max(1, min(most_workers(), _PATCHES_AT_ONCE // size))].append(number)
    results: dict[int, Tensor] = {}
    for crowd, numbers in by_crowd.items():
        # Otherwise the jobs that fill no round come last, with more cores each.
        end = len(numbers) - (0 if steady else len(numbers) % crowd)
        for own, workers in ((numbers[:end], crowd), (numbers[end:], len(numbers) - end)):
            if own:
                results.update(zip(own, on_threads(compute, [jobs[n] for n in own], workers)))
    return [results[number] for number in range(len(jobs))]


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Where no gradient is wanted."""
    length, heads, dim = query.shape
    queries, keys, values = map(array_of, (query, key, value))
    result, attended = blank(query.shape)
    rows = max(_FEWEST_QUERIES, _BLOCK_SCORES // length)
    scores, totals = (
        np.empty((min(rows, length), length), np.float32),
        np.empty((length, heads), np.float32),
    )
    floor = np.full(length, -_SAFE_SCORE, np.float32)
    for head, start in itertools.product(range(heads), range(0, length, rows)):
        block, weights = slice(start, start + rows), scores[: length - start]
        mkl.multiply(queries[block, head], keys[:, head], weights, transposed=True, scale=dim**-0.5)
        if not -_SAFE_SCORE < weights.min() <= weights.max() < _SAFE_SCORE:
            weights -= weights.max(1, keepdims=True)
            np.maximum(weights, floor, out=weights)
        mkl.exponentiate(weights)
        totals[block, head] = np.einsum("ij->i", weights)
        mkl.multiply(weights, values[:, head], attended[block, head])
    attended /= totals[..., None]
    return result
