"""A pass's logits on the CPU, where NumPy is several times as fast as Paddle's reductions.

The operations take one row at a time, which fits into the CPU cache.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.ops.cpu import mkl
from erniekit.ops.cpu.arrays import as_array
from erniekit.ops.logits import MASK_BIASES, MASKED_LOGIT, Candidates, Logits

#: `top` first finds the maximum of each group of this many tokens.
_GROUP_SIZE = 16
#: exp is slow where its result is subnormal, which is below -87.
_MIN_EXPONENT = -80


class CpuLogits(Logits):
    """Logits that are read and changed in the tensor's own memory."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__(logits)
        self._values = as_array(self._logits)

    def are_finite(self) -> NDArray[np.bool_]:
        with np.errstate(all="ignore"):
            return np.isfinite(self._values.sum(1))

    def argmax(self) -> NDArray[np.int64]:
        return self._values.argmax(1)

    def top(self, rows: Sequence[int], count: int) -> list[Candidates]:
        return [_top(self._values[row], count) for row in rows]

    def total_weights(
        self, rows: Sequence[int], maxima: Sequence[float], temperatures: Sequence[float]
    ) -> NDArray[Any]:
        totals, weights = [], np.empty(self.vocab_size, np.float32)
        floor = np.full_like(weights, _MIN_EXPONENT)  # With a scalar, `maximum` is slower.
        for row, maximum, temperature in zip(rows, maxima, temperatures):
            np.subtract(self._values[row], np.float32(maximum), weights)
            if temperature != 1:
                weights *= np.float32(1 / temperature)
            np.maximum(weights, floor, weights)
            if mkl.library():
                mkl.exponentiate(weights)
            else:
                np.exp(weights, weights)
            totals.append(weights.sum())
        return np.array(totals)

    def take(self, rows: NDArray[Any], ids: NDArray[Any]) -> NDArray[np.float32]:
        return self._values[rows, ids]

    def put(self, rows: NDArray[Any], ids: NDArray[Any], values: NDArray[np.float32]) -> None:
        self._values[rows, ids] = values

    def mask(self, rows: Sequence[int], bitmasks: NDArray[np.uint8]) -> None:
        for row, bitmask in zip(rows, bitmasks):
            self._values[row] += MASK_BIASES.take(bitmask, 0).ravel()[: self.vocab_size]

    def row(self, row: int) -> NDArray[np.float32]:
        return self._values[row]


def _top(logits: NDArray[np.float32], count: int) -> Candidates:
    """Sort only the tokens that reach the `count`-th largest of the groups' maxima."""
    if count == 1:
        best = logits.argmax(keepdims=True)
        return Candidates(best, logits[best])
    groups, floor = len(logits) // _GROUP_SIZE, np.float32(MASKED_LOGIT / 2)
    if groups >= count:
        # Group g has the tokens g, g + groups, and so on. The last few tokens are in no group.
        grouped = groups * _GROUP_SIZE
        maxima = logits[:grouped].reshape(_GROUP_SIZE, groups).max(0)
        floor = max(floor, np.partition(maxima, -count)[-count])
        members = np.add.outer(np.arange(0, grouped, groups), np.flatnonzero(maxima >= floor))
        ids = np.append(members, np.arange(grouped, len(logits)))
    else:
        ids = np.arange(len(logits))
    ids = ids[logits[ids] >= floor]
    ids = ids[np.argsort(-logits[ids], kind="stable")[:count]]
    return Candidates(ids, logits[ids])
