"""Our own kernels in C (`csrc/`), which installing builds if GCC is there.

There is a build for AVX2 and one for AVX-512. They trust their arguments, so shapes and dtypes are
checked here.
"""

import ctypes
import importlib.util
import math
import zlib
from ctypes import c_float, c_int64, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from erniekit.ops.cpu.arrays import BFLOAT16, FLOAT32, Array, dither_thresholds, empty
from erniekit.ops.cpu.kernels import Call, Kernels
from erniekit.utils.cpu import AVX2, AVX512, AVX512_VNNI, has_instructions, openmp

#: As in csrc/int8.c.
_INT8_TILE_COLUMNS = 4
#: A matmul with a side of at most this, such as LoRA's rank, is bound by memory.
_THIN = 64
#: From this many rows on, oneDNN's copy of a float32 weight pays.
_MANY_ROWS = 1024
#: Where oneDNN has wider vectors, ours is ahead only up to so many rows.
_FEW_ROWS = 16
#: The weight's gradient of a norm is summed in so many parts, whatever the number of threads.
_NORM_PARTS = 16
#: See csrc/openmp.c.
_OPENMP_FUNCTIONS = (
    "GOMP_parallel",
    "omp_get_thread_num",
    "omp_get_num_threads",
    "omp_get_max_threads",
)


@cache
def _has_wide_vectors() -> bool:
    return has_instructions(AVX512_VNNI)


def panel_width() -> int:
    """Return how many floats two vectors hold, which is the unit of the kernels' sizes."""
    return 32 if _has_wide_vectors() else 16


@cache
def library() -> Any:
    """Load them, or return None if they are not built or cannot run. Import Paddle first."""
    sources = sorted(Path(__file__).with_name("csrc").glob("*.[ch]"))
    checksum = zlib.crc32(b"".join(file.read_bytes() for file in sources))  # As in setup.py.
    instructions = "avx512" if _has_wide_vectors() else "avx2"
    built = importlib.util.find_spec(f"{__package__}._kernels_{instructions}_{checksum:08x}")
    if not (built and has_instructions(AVX2)):
        return None
    try:
        kernels = ctypes.CDLL(built.origin)
    except OSError:  # It was built on a system with another C library.
        return None
    kernels.use_openmp(*(getattr(openmp(), name) for name in _OPENMP_FUNCTIONS))
    return kernels


def max_threads() -> int:
    """Return how many threads a kernel would have, if this thread called it now."""
    return openmp().omp_get_max_threads()


def bind(name: str, *arguments: Array | int | float | ctypes.Array[Any]) -> Call:
    """Bind a kernel to its arguments. Arrays must be contiguous, and the call keeps them alive."""
    call = partial(getattr(library(), name), *map(_as_c, arguments))
    call.holding = arguments  # type: ignore[attr-defined]
    return call


def _as_c(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        assert argument.flags.c_contiguous
        return c_void_p(argument.ctypes.data)
    if isinstance(argument, float):
        return c_float(argument)
    return c_int64(argument) if isinstance(argument, int) else argument


def as_struct(*fields: int) -> ctypes.Array[c_int64]:
    """Return a C struct whose fields are all sizes or addresses."""
    return (c_int64 * len(fields))(*fields)


def _matrix(array: Array) -> ctypes.Array[c_int64]:
    (height, width), (down, across), size = array.shape, array.strides, array.itemsize
    across = size if width == 1 else across
    assert across == size or down == size or height == 1
    matrix = as_struct(array.ctypes.data, size, height, width, down // size, across // size)
    matrix.holding = array  # type: ignore[attr-defined]
    return matrix


def suits_int8_matmul(shape: tuple[int, ...]) -> bool:
    outputs, inputs = shape
    return outputs % _INT8_TILE_COLUMNS == 0 and inputs % panel_width() == 0


def prepack(weight: Array) -> Array:
    """Lay out a weight, [inputs, outputs], in the order in which a matmul reads it."""
    if padding := -weight.shape[1] % panel_width():
        weight = np.pad(weight, [(0, 0), (0, padding)])
    halves = weight.reshape(len(weight), -1, 2, panel_width() // 2).swapaxes(0, 1)
    panels = empty((len(halves), len(weight), panel_width()), weight.dtype)
    if weight.dtype == FLOAT32:
        panels.reshape(halves.shape)[:] = halves
    else:  # One load then has both halves of a row, and a shift or a mask upcasts each.
        panels[:, :, ::2], panels[:, :, 1::2] = halves[:, :, 0], halves[:, :, 1]
    return panels


def _check_alike(first: Array, *others: Array) -> None:
    assert all(a.shape == first.shape and a.dtype == FLOAT32 for a in (first, *others))


class CompiledKernels(Kernels):
    """The compiled kernels, and oneDNN's matmul where that is as fast."""

    def __init__(self, dtype: str) -> None:
        super().__init__(dtype)
        #: Whether our float32 matmul, which attention uses too, is as fast as oneDNN's.
        self.matches_onednn = _has_wide_vectors() or not has_instructions(AVX512)

    def rounded(self, values: Array) -> Array:
        if (values.dtype, self.dtype) != (FLOAT32, BFLOAT16):
            return super().rounded(values)
        result = empty(values.shape, BFLOAT16)
        bind("round_to_bfloat16", values, result, values.size)()
        return result

    def dithered(self, weight: Array) -> Array:
        assert weight.dtype == FLOAT32
        result, thresholds = empty(weight.shape, BFLOAT16), dither_thresholds()
        bind("dither", weight, result, weight.size, thresholds, len(thresholds))()
        return result

    def bind_matmul(
        self, left: Array, right: Array, result: Array, *, scale: float = 1, adds: bool = False
    ) -> Call:
        if not self._is_faster(left, right):
            return super().bind_matmul(left, right, result, scale=scale, adds=adds)
        assert (*left.shape, *result.shape) == (len(result), len(right), len(left), right.shape[1])
        assert right.dtype in (FLOAT32, BFLOAT16) and result.dtype == FLOAT32
        assert result.strides[1] == result.itemsize or result.shape[1] == 1
        return bind("matmul", *map(_matrix, (left, right, result)), float(scale), int(adds))

    def _is_faster(self, left: Array, right: Array) -> bool:
        if left.dtype != FLOAT32 or not (left.size and right.size):
            return False
        if not self.matches_onednn:
            return len(left) <= _FEW_ROWS
        if min(len(left), *right.shape) <= _THIN:
            return True
        return left.flags.c_contiguous and (len(left) < _MANY_ROWS or right.dtype == BFLOAT16)

    def bind_prepacked_matmul(self, rows: Array, panels: Array, result: Array) -> Call:
        """Multiply by what `prepack` has returned."""
        (height, depth), width = rows.shape, result.shape[1]
        assert panels.shape == (math.ceil(width / panel_width()), depth, panel_width())
        assert len(result) == height and rows.dtype == FLOAT32
        return bind("matmul_prepacked", rows, panels, result, panels.itemsize, height, depth, width)

    def bind_int8_matmul(self, rows: Array, codes: Array, scales: Array, result: Array) -> Call:
        """Multiply by int8 `codes`, [outputs, inputs], each row of which has a scale."""
        (height, width), outputs = rows.shape, len(codes)
        assert codes.shape[1] == width and scales.size == outputs and suits_int8_matmul(codes.shape)
        assert result.shape == (height, outputs) and rows.dtype == FLOAT32
        scratch = empty(rows.shape, np.dtype(np.int16)), empty([height])
        return bind("matmul_int8", rows, codes, scales, result, *scratch, height, width, outputs)

    def bind_rms_norm(self, rows: Array, weight: Array, epsilon: float, result: Array) -> Call:
        _check_alike(rows, result)
        _check_alike(rows[0], weight)
        return bind("rms_norm", rows, weight, result, *rows.shape, float(epsilon))

    def rms_norm_backward(
        self, rows: Array, weight: Array, epsilon: float, result_grad: Array, *grads: Array
    ) -> None:
        rows_grad, weight_grad = grads
        _check_alike(rows, result_grad, rows_grad)
        parts = np.zeros((_NORM_PARTS, len(weight)), np.float32)
        arrays = rows, weight, result_grad, rows_grad, parts
        bind("rms_norm_backward", *arrays, len(parts), *rows.shape, float(epsilon))()
        parts.sum(0, out=weight_grad)

    def bind_swiglu(self, gate: Array, up: Array, result: Array) -> Call:
        _check_alike(gate, up, result)
        return bind("swiglu", gate, up, result, gate.size)

    def swiglu_backward(
        self, gate: Array, up: Array, result_grad: Array, gate_grad: Array, up_grad: Array
    ) -> None:
        _check_alike(gate, up, result_grad, gate_grad, up_grad)
        bind("swiglu_backward", gate, up, result_grad, gate_grad, up_grad, gate.size)()

    def gelu(self, source: Array, result: Array) -> None:
        _check_alike(source, result)
        bind("gelu", source, result, source.size)()

    def bind_rope(
        self, heads: Array, angles: Array, result: Array, *, interleaved: bool, direction: int = 1
    ) -> Call:
        _check_alike(heads, result)
        _check_alike(heads[:, 0], *angles)
        return bind(
            "rope", heads, *angles, result, *heads.shape, int(interleaved), float(direction)
        )
