"""Frozen weights in 8 or 4 bits. Plain operations expand one for each use, on any device."""

from functools import cache
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops.token_dispatch import rows_of

if TYPE_CHECKING:
    from erniekit.ops.reference import Ops

#: This many values are encoded at a time, so that they stay in the processor's cache.
_AT_ONCE = 1 << 17
_NF4_BLOCK = 64


class QuantizedWeight:
    """A matrix [outputs, inputs], as a byte for each one or two values, and float32 scales."""

    #: With the scales, for the estimate.
    bytes_per_value: ClassVar[float]

    def __init__(self, matrix: NDArray[Any]) -> None:
        self._height, self._width = matrix.shape
        step = max(1, _AT_ONCE // self._width)
        parts = (
            self._encoded(matrix[start : start + step].astype(np.float32))
            for start in range(0, self._height, step)
        )
        self.codes, self.scales = (paddle.to_tensor(np.concatenate(own)) for own in zip(*parts))

    def expanded(self, dtype: paddle.dtype, start: int = 0, count: int | None = None) -> Tensor:
        """These rows, or all."""
        codes, scales = (
            rows_of(t, start, count or self._height) for t in (self.codes, self.scales)
        )
        with paddle.amp.auto_cast(False):
            matrix = self._decoded(codes, scales)
        return matrix if matrix.dtype == dtype else matrix.astype(dtype)

    def _encoded(self, rows: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[np.float32]]:
        raise NotImplementedError

    def _decoded(self, codes: Tensor, scales: Tensor) -> Tensor:
        raise NotImplementedError


class Int8(QuantizedWeight):
    """Even steps up to each output's largest weight, as in ERNIEKit."""

    bytes_per_value = 1.0

    def _encoded(self, rows: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[np.float32]]:
        shares, largest = _shares_of_the_largest(rows)
        return np.rint(shares * 127).astype(np.int8), largest / 127

    def _decoded(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes.astype("float32") * scales


class NF4(QuantizedWeight):
    """QLoRA's 4-bit NormalFloat. A row is filled up to whole blocks, each with its own scale."""

    bytes_per_value = 1 / 2 + 4 / _NF4_BLOCK

    def _encoded(self, rows: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[np.float32]]:
        filled = np.pad(rows, [(0, 0), (0, -self._width % _NF4_BLOCK)])
        shares, largest = _shares_of_the_largest(filled.reshape(len(rows), -1, _NF4_BLOCK))
        levels, nearest = nf4_levels(), np.zeros(filled.shape, np.uint8)
        for border in (levels[:-1] + levels[1:]) / 2:
            nearest += shares.reshape(filled.shape) > border
        return nearest[:, ::2] * 16 + nearest[:, 1::2], largest

    def _decoded(self, codes: Tensor, scales: Tensor) -> Tensor:
        height = codes.shape[0]
        shares = paddle.gather(
            _pairs_of_levels(paddle.get_device()), codes.astype("int32").flatten()
        )
        filled = (shares.reshape([height, -1, _NF4_BLOCK]) * scales).reshape([height, -1])
        spare = filled.shape[1] - self._width
        return filled.split([self._width, spare], 1)[0] if spare else filled


#: By `compute_type`.
PACKINGS: dict[str, type[QuantizedWeight]] = {"wint8": Int8, "nf4": NF4}


class Product(PyLayer):
    """Keeps neither the expanded weight nor the input."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: QuantizedWeight, ops: "Ops") -> Tensor:
        context.weight, context.dtype, context.ops = weight, hidden.dtype, ops
        return ops.product(hidden, weight.expanded(hidden.dtype), transpose_y=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        result = context.ops.product(gradient, context.weight.expanded(gradient.dtype))
        return result if result.dtype == context.dtype else result.astype(context.dtype)


@cache
def nf4_levels() -> NDArray[np.float32]:
    """Quantiles of the normal distribution, from -1 to 1: seven below 0, and eight above."""
    top = 1 - (1 / 30 + 1 / 32) / 2
    below, above = ([*map(NormalDist().inv_cdf, np.linspace(0.5, top, n))] for n in (8, 9))
    return np.array([*np.negative(below[:0:-1]), *above], np.float32) / np.float32(above[-1])


@cache
def _pairs_of_levels(device: str) -> Tensor:
    """[256, 2]: what each byte means."""
    return paddle.to_tensor(nf4_levels()[np.stack(np.divmod(np.arange(256), 16), 1)])


def _shares_of_the_largest(blocks: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[Any]]:
    largest = np.abs(blocks).max(-1, keepdims=True)
    return blocks / np.where(largest > 0, largest, np.float32(1)), largest
