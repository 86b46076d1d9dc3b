"""Element-wise steps with backward passes of our own.

Paddle's CPU kernels for broadcasts, reductions and their gradients run on one thread and are
slow. The backward passes here use matrix products and same-shape operations in their place.
"""

from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.nn import functional


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Where no gradient is wanted. An outer product stands in for two broadcasts."""
    width = hidden.shape[-1]
    mean_square = paddle.matmul(hidden * hidden, paddle.full([width, 1], 1 / width))
    return paddle.matmul(paddle.rsqrt(mean_square + epsilon), weight.unsqueeze(0)) * hidden


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Where no gradient is wanted. Paddle's tanh is twice as fast as its sigmoid."""
    half = gate * 0.5
    return paddle.tanh(half).multiply_(half).add_(half).multiply_(up)


def swiglu_grads(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Paddle's own gradient of SiLU is NaN below -88, which a real model's experts reach."""
    sigmoid = paddle.tanh(gate * 0.5).scale_(0.5, 0.5)
    activated = gate * sigmoid
    return _slope_by_gate(sigmoid, activated, up), activated


def _slope_by_gate(sigmoid: Tensor, activated: Tensor, up: Tensor) -> Tensor:
    return (activated + sigmoid).subtract_(activated * sigmoid).multiply_(up)


class RMSNorm(PyLayer):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        width = hidden.shape[-1]
        mean_square = paddle.matmul(hidden * hidden, paddle.full([width, 1], 1 / width))
        inverse = paddle.rsqrt(mean_square + epsilon)
        normed = hidden * inverse
        context.save_for_backward(normed, inverse, weight)
        context.wanted = (not hidden.stop_gradient, not weight.stop_gradient)
        return normed * weight

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        normed, inverse, weight = context.saved_tensor()
        rows, width = normed.shape
        product = gradient * normed
        for_hidden = for_weight = None
        if context.wanted[0]:
            along = paddle.matmul(product, weight.unsqueeze(1) / width)
            for_hidden = (gradient * weight).subtract_(normed * along) * inverse
        if context.wanted[1]:
            for_weight = paddle.matmul(paddle.ones([rows]), product)
        return for_hidden, for_weight


class SwiGLU(PyLayer):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        sigmoid = functional.sigmoid(gate)
        activated = gate * sigmoid
        context.save_for_backward(sigmoid, activated, up)
        return activated * up

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        sigmoid, activated, up = context.saved_tensor()
        return _slope_by_gate(sigmoid, activated, up).multiply_(gradient), gradient * activated


class Rotate(PyLayer):
    """RoPE on rows of single heads. The matrix `swap` takes each pair (a, b) to (-b, a)."""

    @staticmethod
    def forward(context: Any, heads: Tensor, tables: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        context.tables = cos, sin, swap = tables
        return paddle.matmul(heads, swap).multiply_(sin).add_(heads * cos)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        cos, sin, swap = context.tables
        return (gradient * cos).subtract_(paddle.matmul(gradient, swap).multiply_(sin))
