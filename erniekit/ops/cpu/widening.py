"""Frozen weights that stay in bfloat16, and are widened to float32 for each use. That is exact."""

from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops.cpu.mkl import memory_of


def widened(weight: Tensor) -> Tensor:
    """Paddle's own cast takes ten times as long."""
    wide = paddle.empty(weight.shape, "float32")
    np.copyto(memory_of(wide), memory_of(weight, ml_dtypes.bfloat16))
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
