"""The MKL in Paddle's wheel, for what Paddle does not expose: strides, batches and threads."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.utils.cpu import bundled

_BY_ROWS, _AS_IS, _TRANSPOSED = 101, 111, 112


@cache
def library() -> Any:
    """Load MKL, or return None for a build of Paddle without it."""
    loaded = bundled("libmklml_intel.so")
    if not loaded:
        return None
    number = ctypes.c_float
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
    """Multiply float32 matrices with any row stride. `transposed` applies to `right`."""
    first, second, third = ((m.ctypes.data, m.strides[0] // 4) for m in (left, right, result))
    form = _BY_ROWS, _AS_IS, _TRANSPOSED if transposed else _AS_IS, *result.shape, left.shape[1]
    library().cblas_sgemm(*form, scale, *first, *second, 0, *third)


class Matrices(NamedTuple):
    """Groups of float32 matrices. `height` and `width` are one number, or one for each group."""

    #: [groups, matrices of a group]
    addresses: NDArray[np.int64]
    height: Any
    width: Any
    #: In values, from one row to the next.
    stride: int


class BatchedMatmul:
    """Many matmuls in one call, which spreads them over the threads."""

    def __init__(
        self,
        left: Matrices,
        right: Matrices,
        result: Matrices,
        *,
        holding: Any,
        transposed: bool = False,
        scale: float = 1,
        adds: bool = False,
    ) -> None:
        """Prepare the call. `transposed` applies to `right`, and `adds` accumulates in `result`.

        The addresses of `right` are offsets into the array that each call is given. `holding` keeps
        alive the arrays that `left` and `result` point into.
        """
        self._holding = holding
        groups, members = result.addresses.shape
        numbers = [_AS_IS, _TRANSPOSED if transposed else _AS_IS, result.height, result.width]
        numbers += [left.width, left.stride, right.stride, result.stride, members]
        *form, a_stride, b_stride, c_stride, counts = (np.full(groups, n, np.intc) for n in numbers)
        alpha, beta = (np.full(groups, factor, np.float32) for factor in (scale, adds))
        a, b, c = (matrices.addresses.flatten() for matrices in (left, right, result))
        self._offsets, self._rights = b.copy(), b
        vectors = *form, alpha, a, a_stride, b, b_stride, beta, c, c_stride, counts
        # Each pointer holds on to its vector.
        *pointers, last = (vector.ctypes.data_as(ctypes.c_void_p) for vector in vectors)
        self._arguments = _BY_ROWS, *pointers, groups, last

    def __call__(self, rights: NDArray[Any]) -> None:
        np.add(self._offsets, rights.ctypes.data, self._rights)
        library().cblas_sgemm_batch(*self._arguments)


def exponentiate(values: NDArray[Any]) -> None:
    """Apply exp in place to contiguous float32. With AVX2, NumPy takes four times as long."""
    library().vsExp(values.size, values.ctypes.data, values.ctypes.data)
