"""The MKL that Paddle brings, for what Paddle does not pass on: strides, and threads' own cores."""

import ctypes
from functools import cache
from typing import Any

from numpy.typing import NDArray

from erniekit.cpu import bundled

_BY_ROWS, _AS_IS, _TRANSPOSED = 101, 111, 112


@cache
def library() -> Any:
    """None for a build of Paddle without it."""
    loaded, number = bundled("libmklml_intel.so"), ctypes.c_float
    if not loaded:
        return None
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
