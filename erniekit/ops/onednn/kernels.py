"""oneDNN's kernels on arrays. Each writes into a `result` that it is given.

Those that are named `to_…` return the call, which may be made any number of times.
"""

from collections.abc import Callable
from ctypes import c_char, c_float, c_int64, c_void_p
from functools import cache, partial
from typing import Any

import numpy as np

from erniekit.cpu import AVX512, has_instructions, onednn
from erniekit.ops.cpu.arrays import Array, empty
from erniekit.ops.onednn.library import Call, Role, Step, primitive

_MULTIPLY, _LARGER = 0x1FFF1, 0x1FFF2
_GELU, _SILU, _SOFTMAX = 0x2B, 0x2C, 0x30000
_FORWARD, _BACKWARD, _GIVEN_STATISTICS, _SCALED = 96, 128, 1, 2
#: Below this many values, NumPy is done before oneDNN has begun.
_FEWEST_TO_CAST = 1 << 16
_ONE_TO_ONE = Role.SOURCE, Role.RESULT
_BACKWARDS = Role.FOR_SOURCE, Role.FOR_RESULT


def multiply(left: Array, right: Array, result: Array, **options: Any) -> None:
    to_multiply(left, right, result, **options)()


def to_multiply(
    left: Array, right: Array, result: Array, *, scale: float = 1, adds: bool = False
) -> Call:
    """Two matrices of one type, perhaps transposed, to float32. Sums are made in float32.

    This is oneDNN's BLAS, which unlike its `matmul` compiles nothing for a new shape.
    """
    assert left.dtype == right.dtype and result.shape == (len(left), right.shape[1])
    (first, *a), (second, *b), (_, *c) = _matrix(left), _matrix(right), _matrix(result)
    arguments = first, second, *result.shape, len(right), scale, *a, *b, adds, *c
    return Call(_gemm(left.itemsize), arguments, holding=(left, right, result))


def _matrix(array: Array) -> tuple[bytes, int, int]:
    """Whether it is transposed, where it is, and how far apart its stored rows are."""
    (height, width), (down, across) = array.shape, array.strides
    if across == array.itemsize and down >= width * across:
        return b"N", array.ctypes.data, down // across
    return b"T", array.ctypes.data, max(height, across // down)


@cache
def _gemm(item_size: int) -> Any:
    function = onednn().dnnl_sgemm if item_size == 4 else onednn().dnnl_gemm_bf16bf16f32
    matrix = c_void_p, c_int64
    function.argtypes = (c_char, c_char, *[c_int64] * 3, c_float, *matrix * 2, c_float, *matrix)
    return function


def copy(source: Array, result: Array) -> None:
    """Between any types and strides. Rounding is to the nearest, and then to even."""
    if source.size < _FEWEST_TO_CAST:
        np.copyto(result, source, "unsafe")
    else:
        to_copy(source, result)()


def to_copy(source: Array, result: Array) -> Callable[[], None]:
    if source.dtype != result.dtype and not has_instructions(AVX512):
        return partial(np.copyto, result, source, "unsafe")  # oneDNN's is 100 times slower there.
    return primitive("reorder", _ONE_TO_ONE, {Role.SOURCE: source, Role.RESULT: result})


def cast(source: Array, dtype: np.dtype[Any]) -> Array:
    """Of a contiguous array."""
    if source.dtype == dtype:
        return source
    result = empty(source.shape, dtype)
    copy(source.ravel(), result.ravel())
    return result


def times(first: Array, second: Array, result: Array, *, adds: bool = False) -> None:
    _to_combine(_MULTIPLY, first, second, result, [Step(None)] * adds)()


def _to_combine(
    algorithm: int, first: Array, second: Array, result: Array, steps: list[Step]
) -> Call:
    arrays = {Role.SOURCE: first, Role.SECOND: second, Role.RESULT: result}
    return primitive("binary", (algorithm, *arrays), arrays, steps)


def to_gate(gate: Array, factor: Array, result: Array) -> Call:
    # Only the kernel for two operands has a fast way to further steps.
    return _to_combine(_LARGER, gate, gate, result, [Step(_SILU), Step(_MULTIPLY, factor)])


def silu_back(gate: Array, above: Array, result: Array) -> None:
    arrays = {Role.FOR_SOURCE: result, Role.FOR_RESULT: above, Role.SOURCE: gate}
    primitive("eltwise_backward", (_SILU, *arrays, 1.0, 0.0, None), arrays)()


def gelu(source: Array, result: Array) -> None:
    arrays = {Role.SOURCE: source, Role.RESULT: result}
    primitive("eltwise_forward", (_FORWARD, _GELU, *arrays, 0.0, 0.0), arrays)()


def to_softmax(scores: Array, result: Array) -> Call:
    arrays = {Role.SOURCE: scores, Role.RESULT: result}
    return primitive("softmax_forward", (_FORWARD, _SOFTMAX, *arrays, scores.ndim - 1), arrays)


def to_softmax_back(weights: Array, slopes: Array) -> Callable[[], None]:
    """In place, from the slopes by the weights to those by the scores."""

    def plainly() -> None:
        np.subtract(slopes, np.einsum("ij,ij->i", weights, slopes)[:, None], slopes)
        np.multiply(slopes, weights, slopes)

    if not has_instructions(AVX512):  # oneDNN's would then take five times as long.
        return plainly
    arrays = {Role.FOR_SOURCE: slopes, Role.FOR_RESULT: slopes, Role.RESULT: weights}
    return primitive("softmax_backward", (_SOFTMAX, *arrays, weights.ndim - 1, None), arrays)


def to_norm(rows: Array, squares: Array, weight: Array, epsilon: float, result: Array) -> Call:
    """RMSNorm is LayerNorm that is told of a mean of 0, and of the mean square as the variance."""
    arrays = {**_statistics(rows, squares, weight), Role.RESULT: result}
    arguments = _FORWARD, *_ONE_TO_ONE, Role.MEAN, epsilon, _GIVEN_STATISTICS | _SCALED
    return primitive("layer_normalization_forward", arguments, arrays)


def norm_back(
    rows: Array, squares: Array, weight: Array, epsilon: float, above: Array, *results: Array
) -> None:
    """The results are the gradients of the rows and of the weight."""
    for_rows, for_weight = results
    arrays = {**_statistics(rows, squares, weight), Role.FOR_RESULT: above}
    arrays |= {Role.FOR_SOURCE: for_rows, Role.FOR_SCALE: for_weight}
    arguments = _BACKWARD, *_BACKWARDS, Role.SOURCE, Role.MEAN, epsilon, _SCALED, None
    primitive("layer_normalization_backward", arguments, arrays)()
    # LayerNorm takes off what would move the mean, which RMSNorm is free to move.
    taken = np.einsum("ij,j->i", above, weight / len(weight)) / np.sqrt(squares + epsilon)
    for_rows += taken[:, None]


def _statistics(rows: Array, squares: Array, weight: Array) -> dict[Role, Array]:
    means = np.zeros_like(squares)
    return {Role.SOURCE: rows, Role.MEAN: means, Role.VARIANCE: squares, Role.SCALE: weight}
