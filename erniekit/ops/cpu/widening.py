"""Frozen weights that stay in bfloat16, and are widened to float32 for each use. That is exact."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops.cpu.arrays import array_of, blank


def widened(weight: Tensor) -> Tensor:
    """Paddle's own cast takes ten times as long."""
    wide, values = blank(weight.shape)
    np.copyto(values, array_of(weight))
    return wide


class Product(PyLayer):
    """Keeps neither the widened weight nor the input."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        return paddle.matmul(hidden, widened(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return paddle.matmul(gradient, widened(context.weight), transpose_y=True), None
