"""Pairs of a token and one of its experts, sorted by expert, and products over them.

Three tokens that chose the experts (2, 0), (0, 1) and (2, 0):

    expert  0 0 0 1 2 2
    token   0 1 2 1 0 2
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor


class TokenDispatch:
    def __init__(self, chosen: NDArray[Any], experts: int) -> None:
        """`chosen` is [tokens, experts of each], on the host."""
        self.length, self.per_token = chosen.shape
        order = np.argsort(chosen.astype(np.uint16), axis=None, kind="stable")
        original = np.empty_like(order)
        original[order] = np.arange(len(order))
        places = (chosen + experts * np.arange(self.length)[:, None]).ravel()
        vectors = np.concatenate([places, order, original, order // self.per_token])
        #: Token by token, each pair's place in a flat [tokens, experts]; the sorting of the pairs,
        #: and its inverse; and each sorted pair's token.
        self.places, self.order, self.original, self.tokens = paddle.to_tensor(vectors).split(
            [len(order)] * 4
        )
        counts = np.bincount(chosen.ravel()).tolist()
        #: Of the experts that have tokens.
        self.counts = {expert: count for expert, count in enumerate(counts) if count}

    def whole(self) -> "ExpertSpan":
        return ExpertSpan(0, self.counts)

    def by_expert(self) -> list["ExpertSpan"]:
        starts = accumulate(self.counts.values(), initial=0)
        return [
            ExpertSpan(start, {e: count}) for start, (e, count) in zip(starts, self.counts.items())
        ]


class ExpertSpan(NamedTuple):
    """The sorted pairs of some experts. Its matrices have a row for each pair."""

    start: int
    counts: dict[int, int]

    @property
    def size(self) -> int:
        return sum(self.counts.values())

    def of(self, pairs: Tensor) -> Tensor:
        return rows_of(pairs, self.start, self.size)

    def parts(self, rows: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each expert, with its own rows."""
        starts = accumulate(self.counts.values(), initial=0)
        for start, (expert, count) in zip(starts, self.counts.items()):
            yield expert, rows_of(rows, start, count)


def rows_of(matrix: Tensor, start: int, count: int) -> Tensor:
    """In the same memory, with no gradient. Where strides are off, as on XPU, a slice copies."""
    return matrix._slice(start, start + count)
