"""RMSNorm, SwiGLU and RoPE, in float32. Each keeps only its inputs."""

from typing import Any

import numpy as np
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops.cpu.arrays import Array, array_of, blank
from erniekit.ops.cpu.onednn import multiply, norm_back, silu_back, times, to_gate, to_norm


def mean_squares(hidden: Tensor) -> Array:
    rows = array_of(hidden)
    return np.einsum("ij,ij->i", rows, rows) / np.float32(rows.shape[1])


def normed(hidden: Tensor, *, weight: Tensor, squares: Array, epsilon: float) -> Tensor:
    result, values = blank(hidden.shape)
    to_norm(array_of(hidden), squares, array_of(weight), epsilon, values)()
    return result


class RMSNorm(PyLayer):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, squares: Array, epsilon: float
    ) -> Tensor:
        context.save_for_backward(hidden.contiguous())
        context.given = weight, squares, epsilon
        context.wanted = not hidden.stop_gradient, not weight.stop_gradient
        return normed(hidden, weight=weight, squares=squares, epsilon=epsilon)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [hidden], (weight, squares, epsilon) = context.saved_tensor(), context.given
        results, values = zip(blank(hidden.shape), blank(weight.shape))
        norm_back(array_of(hidden), squares, array_of(weight), epsilon, array_of(gradient), *values)
        return tuple(own if wanted else None for own, wanted in zip(results, context.wanted))


def gated(gate: Tensor, up: Tensor) -> Tensor:
    result, values = blank(gate.shape)
    to_gate(array_of(gate), array_of(up), values)()
    return result


class SwiGLU(PyLayer):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate.contiguous(), up.contiguous())
        context.wanted = not gate.stop_gradient, not up.stop_gradient
        return gated(gate, up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = context.saved_tensor()
        for_gate, values = blank(gate.shape)
        times(array_of(gradient), array_of(up), values)
        silu_back(array_of(gate), values, values)
        results = for_gate, gated(gate, gradient)
        return tuple(own if wanted else None for own, wanted in zip(results, context.wanted))


class Rotate(PyLayer):
    """On rows of single heads. The matrix `swap` takes each pair (a, b) to (-b, a)."""

    @staticmethod
    def forward(context: Any, heads: Tensor, tables: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        context.tables = tables
        return _rotated(heads, tables, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _rotated(gradient, context.tables, -1)


def _rotated(heads: Tensor, tables: tuple[Tensor, ...], direction: int) -> Tensor:
    rows, cos, sin, swap = map(array_of, (heads, *tables))
    result, values = blank(rows.shape)
    multiply(rows, swap, values, scale=direction)
    times(values, sin, values)
    times(rows, cos, values, adds=True)
    return result
