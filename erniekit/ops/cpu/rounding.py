"""Weights from float32 to bfloat16, so that small updates are not rounded away.

A base is stored in bfloat16, and a step moves a weight by a tenth of that type's spacing, or less.
To the nearest value, every weight would be rounded back. So each has a threshold of its own, and a
tenth of them go up by a whole spacing, which a product's sum evens out. The thresholds are fixed,
and a value that bfloat16 can hold stays as it is.
"""

from functools import cache

import numpy as np

from erniekit.ops.cpu.arrays import BFLOAT16, Array

#: A prime, so that no two rows have the same thresholds. That many values stay in the cache.
_PERIOD = 65521


def dithered(weight: Array) -> Array:
    """Of contiguous float32."""
    bits, thresholds = weight.reshape(-1).view(np.uint32), _thresholds()
    result, sums = np.empty(len(bits), np.uint16), np.empty_like(thresholds)
    for start in range(0, len(bits), _PERIOD):
        count = len(own := bits[start : start + _PERIOD])
        np.add(own, thresholds[:count], sums[:count])
        result[start : start + count] = np.right_shift(sums[:count], 16, sums[:count])
    return result.view(BFLOAT16).reshape(weight.shape)


@cache
def _thresholds() -> Array:
    return np.random.RandomState(0).randint(1 << 16, size=_PERIOD, dtype=np.uint32)
