"""The array operations that the CPU's layers are made of, here from oneDNN's primitives.

`compiled.py` has faster ones. Each writes into a `result` that it is given, and all arrays but a
matmul's are contiguous float32. A `bind_` method returns a call that may be made many times.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from erniekit.ops.cpu import onednn
from erniekit.ops.cpu.arrays import Array, dithered, empty

Call = Callable[[], object]


class Kernels:
    """The kernels that need no compiler."""

    def __init__(self, dtype: str) -> None:
        #: What a matmul's operands are rounded to.
        self.dtype: np.dtype[Any] = np.dtype(dtype)

    def rounded(self, values: Array) -> Array:
        """Round to the nearest value in `dtype`. What has that dtype already is not copied."""
        return onednn.cast(values, self.dtype)

    def dithered(self, weight: Array) -> Array:
        return dithered(weight)

    def multiply(self, left: Array, right: Array, result: Array, **options: Any) -> None:
        self.bind_matmul(left, right, result, **options)()

    def bind_matmul(
        self, left: Array, right: Array, result: Array, *, scale: float = 1, adds: bool = False
    ) -> Call:
        """Either operand may be transposed, and `right` may be bf16 while `left` is float32."""
        if left.dtype == right.dtype:
            return onednn.bind_matmul(left, right, result, scale=scale, adds=adds)

        def upcast_and_multiply() -> None:
            if right.flags.c_contiguous:
                upcast = onednn.cast(right, left.dtype)
            else:
                upcast = onednn.cast(right.T, left.dtype).T
            onednn.multiply(left, upcast, result, scale=scale, adds=adds)

        return upcast_and_multiply

    def bind_rms_norm(self, rows: Array, weight: Array, epsilon: float, result: Array) -> Call:
        squares = empty(rows.shape[:1])
        normalize = onednn.bind_rms_norm(rows, squares, weight, epsilon, result)
        return _in_turn(partial(_mean_squares, rows, squares), normalize)

    def rms_norm_backward(
        self, rows: Array, weight: Array, epsilon: float, result_grad: Array, *grads: Array
    ) -> None:
        """Write the gradients of the rows and of the weight into the two `grads`."""
        _mean_squares(rows, squares := empty(rows.shape[:1]))
        onednn.rms_norm_backward(rows, squares, weight, epsilon, result_grad, *grads)

    def bind_swiglu(self, gate: Array, up: Array, result: Array) -> Call:
        return onednn.bind_swiglu(gate, up, result)

    def swiglu_backward(
        self, gate: Array, up: Array, result_grad: Array, gate_grad: Array, up_grad: Array
    ) -> None:
        onednn.elementwise_multiply(result_grad, up, gate_grad)
        onednn.silu_backward(gate, gate_grad, gate_grad)
        onednn.bind_swiglu(gate, result_grad, up_grad)()

    def gelu(self, source: Array, result: Array) -> None:
        onednn.gelu(source, result)

    def bind_rope(
        self, heads: Array, angles: Array, result: Array, *, interleaved: bool, direction: int = 1
    ) -> Call:
        """`heads` are [positions, heads, dim], and `angles` their cos and sin, [2, positions, dim].

        With a `direction` of -1, it rotates the other way.
        """
        dim, (cos, sin), unswapped = heads.shape[2], angles[:, :, None], empty(heads.shape)
        rows, swapped = heads.reshape(-1, dim), result.reshape(-1, dim)
        return _in_turn(
            onednn.bind_matmul(rows, swap_matrix(dim, interleaved), swapped, scale=direction),
            partial(np.multiply, result, sin, result),
            partial(np.multiply, heads, cos, unswapped),
            partial(np.add, result, unswapped, result),
        )


@cache
def swap_matrix(dim: int, interleaved: bool) -> Array:
    """Return the matrix that takes each of RoPE's pairs (a, b) to (-b, a)."""
    channels = np.arange(dim)
    first, second = channels.reshape(-1, 2).T if interleaved else channels.reshape(2, -1)
    swap = np.zeros((dim, dim), np.float32)
    swap[second, first], swap[first, second] = -1, 1
    return swap


def _mean_squares(rows: Array, result: Array) -> None:
    np.einsum("ij,ij->i", rows, rows, out=result)
    result /= np.float32(rows.shape[1])


def _in_turn(*calls: Call) -> Call:
    def run() -> None:
        for call in calls:
            call()

    return run
