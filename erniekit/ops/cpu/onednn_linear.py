"""A linear layer's product. Its operands are rounded to one type, and all else is float32."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops.cpu.arrays import FLOAT32, Array, array_of, blank, dithered, tensor_of
from erniekit.ops.cpu.onednn import cast, multiply


class Recompute(NamedTuple):
    """How to make a tensor again from others that the backward pass keeps anyway.

    A product keeps its input's `recipe`, if that has one, in place of the input.
    """

    make: Callable[..., Tensor]
    sources: tuple[Tensor, ...]


def operand(tensor: Tensor, dtype: np.dtype[Any]) -> Array:
    return cast(array_of(tensor), dtype)


def weight_operand(weight: Tensor, dtype: np.dtype[Any]) -> Array:
    values = array_of(weight)
    return dithered(values) if values.itemsize > dtype.itemsize else cast(values, dtype)


def product(left: Array, right: Array, bias: Tensor | None = None) -> Tensor:
    result, values = blank((len(left), right.shape[1]))
    if bias is not None:
        values[:] = array_of(bias)
    multiply(left, right, values, adds=bias is not None)
    return result


def shared_operand(hidden: Tensor, dtype: np.dtype[Any]) -> Array:
    """Rounded once, for all layers that take this input."""
    if dtype == FLOAT32:
        return array_of(hidden)
    if vars(hidden).get("rounded_at") != hidden.inplace_version:
        hidden.rounded, hidden.rounded_at = operand(hidden, dtype), hidden.inplace_version
    return hidden.rounded


class Product(PyLayer):
    """Under a frozen weight, nothing of the input is kept."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: np.dtype[Any]
    ) -> Tensor:
        inputs = shared_operand(hidden, dtype)
        context.wanted = [
            not own.stop_gradient for own in (hidden, weight, bias) if own is not None
        ]
        recipe = None if hidden.inplace_version else vars(hidden).get("recipe")
        context.make, sources = recipe or (_as_it_is, (tensor_of(inputs),))
        context.weight, context.dtype = weight, dtype
        if not weight.stop_gradient:
            context.save_for_backward(*sources)
        return product(inputs, weight_operand(weight, dtype), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dtype, above = context.dtype, operand(gradient, context.dtype)
        ways = (
            lambda: product(above, weight_operand(context.weight, dtype).T),
            lambda: product(operand(context.make(*context.saved_tensor()), dtype).T, above),
            lambda: gradient.sum(0),
        )
        return tuple(way() if is_wanted else None for way, is_wanted in zip(ways, context.wanted))


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor
