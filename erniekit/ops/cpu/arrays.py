"""Tensors as NumPy arrays in the same memory, for the CPU's libraries, and casts of weights."""

import math
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

Array = NDArray[Any]

FLOAT32, BFLOAT16 = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16)
_TYPES = {paddle.float32: FLOAT32, paddle.bfloat16: BFLOAT16, paddle.int8: np.dtype(np.int8)}
_HOST, _CACHE_LINE = paddle.CPUPlace(), 64
#: A prime, so that no two rows have the same thresholds. That many values stay in the CPU cache.
_DITHER_PERIOD = 65521


class _Memory:
    """A tensor's memory as NumPy sees it. An array keeps this alive, and this the tensor."""

    def __init__(self, tensor: Tensor, dtype: np.dtype[Any]) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "typestr": f"<u{dtype.itemsize}",
        }


def as_array(tensor: Tensor) -> Array:
    """View a float32, bf16 or int8 tensor as an array. One that is not contiguous is copied."""
    dtype = _TYPES[tensor.dtype]
    return np.asarray(_Memory(tensor.contiguous(), dtype)).view(dtype)


def as_tensor(values: Array) -> Tensor:
    """View a contiguous array as a tensor."""
    plain = values.view(np.uint16) if values.dtype == BFLOAT16 else values
    return Tensor(value=plain, place=_HOST, zero_copy=True)


def empty_tensor(shape: Any, dtype: np.dtype[Any] = FLOAT32) -> tuple[Tensor, Array]:
    """Allocate a tensor, and return it with an array in the same memory."""
    values = empty(shape, dtype)
    return as_tensor(values), values


def empty(shape: Any, dtype: np.dtype[Any] = FLOAT32) -> Array:
    """Allocate an array that begins on a cache line.

    Paddle's tensors do too, but glibc before 2.38 cannot reuse a freed aligned block for the same
    size, and the heap grows by a third.
    """
    memory = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


def upcast(weight: Tensor) -> Tensor:
    """Cast bf16 to float32, which is exact. Paddle's cast takes ten times as long."""
    result, values = empty_tensor(weight.shape)
    np.copyto(values, as_array(weight))
    return result


def dithered(weight: Array) -> Array:
    """Round a contiguous float32 weight to bf16, so that small updates are not rounded away.

    A base model is stored in bf16, and a step moves a weight by a tenth of bf16's spacing, or less.
    Rounding to the nearest value would undo every update. So each weight has its own threshold, and
    a tenth of them go up by a whole spacing, which a matmul's sum evens out. The thresholds are
    fixed, and a value that bf16 can hold stays as it is.
    """
    bits, thresholds = weight.reshape(-1).view(np.uint32), dither_thresholds()
    result, sums = np.empty(len(bits), np.uint16), np.empty_like(thresholds)
    for start in range(0, len(bits), _DITHER_PERIOD):
        chunk = bits[start : start + _DITHER_PERIOD]
        count = len(chunk)
        np.add(chunk, thresholds[:count], sums[:count])
        result[start : start + count] = np.right_shift(sums[:count], 16, sums[:count])
    return result.view(BFLOAT16).reshape(weight.shape)


@cache
def dither_thresholds() -> Array:
    return np.random.RandomState(0).randint(1 << 16, size=_DITHER_PERIOD, dtype=np.uint32)
