"""Tensors as NumPy arrays in the same memory, which is how the CPU's libraries get them."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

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
