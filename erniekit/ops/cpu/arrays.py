"""Tensors as NumPy arrays in the same memory, their rounding to bfloat16, and worker threads."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.ops.cpu import mkl
from erniekit.utils.cpu import bundled, onednn

# WAS-MODULE-DOC Tensors as NumPy arrays in the same memory, which is how the CPU's libraries get
# them.


Array = NDArray[Any]

FLOAT32, BFLOAT16 = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16)
_TYPES = {paddle.float32: FLOAT32, paddle.bfloat16: BFLOAT16}
_HOST, _CACHE_LINE = paddle.CPUPlace(), 64


class _Memory:
    """An array holds on to this, and this to its tensor."""

    def __init__(self, tensor: Tensor, dtype: np.dtype[Any]) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "typestr": f"<u{dtype.itemsize}",
        }


def array_of(tensor: Tensor) -> Array:
    """Of float32 or bfloat16. A view that is not contiguous is copied."""
    dtype = _TYPES[tensor.dtype]
    return np.asarray(_Memory(tensor.contiguous(), dtype)).view(dtype)


def blank(shape: Any, dtype: np.dtype[Any] = FLOAT32) -> tuple[Tensor, Array]:
    """A new tensor, and its array."""
    values = empty(shape, dtype)
    return tensor_of(values), values


def tensor_of(values: Array) -> Tensor:
    """Of a contiguous array."""
    plain = values.view(np.uint16) if values.dtype == BFLOAT16 else values
    return Tensor(value=plain, place=_HOST, zero_copy=True)


def empty(shape: Any, dtype: np.dtype[Any] = FLOAT32) -> Array:
    """It begins on a cache line.

    So would Paddle's, but glibc before 2.38 cannot give a freed aligned block out again for the
    same size, and the heap grows by a third.
    """
    memory = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


# WAS-MODULE-DOC Weights from float32 to bfloat16, so that small updates are not rounded away.
#
# A base is stored in bfloat16, and a step moves a weight by a tenth of its spacing, or less.
# To the nearest value, every weight would be rounded back. So each has its own threshold, and a
# tenth of them go up by a whole spacing, which a product's sum evens out. The thresholds are fixed,
# and a value that bfloat16 can hold stays as it is.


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


# WAS-MODULE-DOC Jobs side by side, each with cores of its own. Paddle computes all but products on
# one thread.


_MOST_WORKERS = 8

Job = TypeVar("Job")
Result = TypeVar("Result")


def most_workers() -> int:
    return min(mkl.library().MKL_Get_Max_Threads(), _MOST_WORKERS) if mkl.library() else 1


def dealt(jobs: Sequence[Job], cost: Callable[[Job], float]) -> list[list[Job]]:
    """A hand for each worker. Dealing beforehand makes a run repeat to the bit."""
    hands: list[list[Job]] = [[] for _ in range(min(most_workers(), len(jobs)))]
    totals = [0.0] * len(hands)
    for job in sorted(jobs, key=cost, reverse=True):
        lightest = totals.index(min(totals))
        hands[lightest].append(job)
        totals[lightest] += cost(job)
    return hands


def on_threads(compute: Callable[[Job], Result], jobs: Sequence[Job], workers: int) -> list[Result]:
    """Without gradients. The number of workers changes the results' rounding."""
    if workers == 1:
        with paddle.no_grad():
            return list(map(compute, jobs))
    share = mkl.library().MKL_Get_Max_Threads() // workers

    def run(job: Job) -> Result:
        mkl.library().MKL_Set_Num_Threads_Local(share)
        # oneDNN is linked to GNU's OpenMP, and yet runs on Intel's where Paddle has loaded that.
        for library in filter(None, (onednn(), bundled("libiomp5.so"))):
            library.omp_set_num_threads(share)
        with paddle.no_grad():
            return compute(job)

    return list(_pool(os.getpid(), workers).map(run, jobs))


@cache
def _pool(process: int, workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "computing")
