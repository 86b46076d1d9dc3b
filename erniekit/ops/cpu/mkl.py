"""The MKL that Paddle brings, for what Paddle does not pass on: strides, and threads' own cores."""

import ctypes
import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

_BY_ROWS, _AS_IS, _TRANSPOSED = 101, 111, 112


@cache
def library() -> Any:
    """None for a build of Paddle without it."""
    file = Path(paddle.__file__).with_name("libs") / "libmklml_intel.so"
    if not file.exists():
        return None
    loaded, number = ctypes.CDLL(str(file)), ctypes.c_float
    matrix: list[Any] = [ctypes.c_void_p, ctypes.c_int]
    loaded.cblas_sgemm.argtypes = [*[ctypes.c_int] * 6, number, *matrix * 2, number, *matrix]
    loaded.vsExp.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]
    return loaded


def multiply(
    left: NDArray[Any],
    right: NDArray[Any],
    result: NDArray[Any],
    *,
    transposed: bool = False,
    scale: float = 1,
) -> None:
    """Float32 matrices whose rows may lie apart. `transposed` is about the right one."""
    first, second, third = ((m.ctypes.data, m.strides[0] // 4) for m in (left, right, result))
    form = _BY_ROWS, _AS_IS, _TRANSPOSED if transposed else _AS_IS, *result.shape, left.shape[1]
    library().cblas_sgemm(*form, scale, *first, *second, 0, *third)


def exponentiate(values: NDArray[Any]) -> None:
    """In place, for contiguous float32. With AVX2, NumPy takes four times as long."""
    library().vsExp(values.size, values.ctypes.data, values.ctypes.data)


def memory_of(tensor: Tensor, dtype: Any = np.float32) -> NDArray[Any]:
    """Of a contiguous tensor of that type, which must be held on to while this is used."""
    size = np.dtype(dtype).itemsize * math.prod(tensor.shape)
    memory = (ctypes.c_char * size).from_address(tensor.data_ptr())
    return np.ndarray(tensor.shape, dtype, memoryview(memory))
