"""Frozen weights in 8 or 4 bits, dequantised for each use by plain operations on any device."""

from collections.abc import Callable
from functools import cache
from statistics import NormalDist
from typing import Any, ClassVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.autograd import PyLayer

#: This many values are encoded at a time, so that they stay in the processor's cache.
_AT_ONCE = 1 << 17
_NF4_BLOCK = 64


def view_rows(matrix: Tensor, start: int, count: int) -> Tensor:
    """View rows of a matrix, without a gradient. A slice would copy where strides are off (XPU)."""
    return matrix._slice(start, start + count)


class QuantizedWeight:
    """A matrix [outputs, inputs], as a byte for each one or two values, and float32 scales."""

    #: Scales included, for the memory estimate.
    bytes_per_value: ClassVar[float]

    def __init__(self, matrix: NDArray[Any]) -> None:
        self._height, self._width = matrix.shape
        step = max(1, _AT_ONCE // self._width)
        parts = (
            self._encode(matrix[start : start + step].astype(np.float32))
            for start in range(0, self._height, step)
        )
        self.codes, self.scales = (
            paddle.to_tensor(np.concatenate(arrays)) for arrays in zip(*parts)
        )

    def dequantize(self, dtype: paddle.dtype, start: int = 0, count: int | None = None) -> Tensor:
        """Return `count` rows from `start`, or all rows, in `dtype`."""
        count = count or self._height
        codes, scales = view_rows(self.codes, start, count), view_rows(self.scales, start, count)
        with paddle.amp.auto_cast(False):
            matrix = self._decode(codes, scales)
        return matrix if matrix.dtype == dtype else matrix.astype(dtype)

    def _encode(self, rows: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[np.float32]]:
        raise NotImplementedError

    def _decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        raise NotImplementedError


class Int8(QuantizedWeight):
    """Symmetric int8 with an absmax scale for each output, as in ERNIEKit."""

    bytes_per_value = 1.0

    def _encode(self, rows: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[np.float32]]:
        normalized, absmax = _normalize_by_absmax(rows)
        return np.rint(normalized * 127).astype(np.int8), absmax / 127

    def _decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes.astype("float32") * scales


class NF4(QuantizedWeight):
    """QLoRA's 4-bit NormalFloat. A row is padded to whole blocks, each with its own scale."""

    bytes_per_value = 1 / 2 + 4 / _NF4_BLOCK

    def _encode(self, rows: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[np.float32]]:
        padded = np.pad(rows, [(0, 0), (0, -self._width % _NF4_BLOCK)])
        normalized, absmax = _normalize_by_absmax(padded.reshape(len(rows), -1, _NF4_BLOCK))
        levels, nearest = nf4_levels(), np.zeros(padded.shape, np.uint8)
        for border in (levels[:-1] + levels[1:]) / 2:
            nearest += normalized.reshape(padded.shape) > border
        return nearest[:, ::2] * 16 + nearest[:, 1::2], absmax

    def _decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        height = codes.shape[0]
        levels = _pairs_of_levels(paddle.get_device())
        normalized = paddle.gather(levels, codes.astype("int32").flatten())
        padded = (normalized.reshape([height, -1, _NF4_BLOCK]) * scales).reshape([height, -1])
        padding = padded.shape[1] - self._width
        return padded.split([self._width, padding], 1)[0] if padding else padded


#: By the value of `compute_type`.
QUANTIZED_TYPES: dict[str, type[QuantizedWeight]] = {"wint8": Int8, "nf4": NF4}


class QuantizedMatmul(PyLayer):
    """A matmul with a quantised weight. It saves neither the dequantised weight nor the input."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: QuantizedWeight, matmul: Callable[..., Tensor]
    ) -> Tensor:
        ctx.weight, ctx.dtype, ctx.matmul = weight, hidden.dtype, matmul
        return matmul(hidden, weight.dequantize(hidden.dtype), transpose_y=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        result = ctx.matmul(gradient, ctx.weight.dequantize(gradient.dtype))
        return result if result.dtype == ctx.dtype else result.astype(ctx.dtype)


@cache
def nf4_levels() -> NDArray[np.float32]:
    """Return quantiles of the normal distribution from -1 to 1: seven below 0, eight above."""
    top = 1 - (1 / 30 + 1 / 32) / 2
    below, above = ([*map(NormalDist().inv_cdf, np.linspace(0.5, top, n))] for n in (8, 9))
    return np.array([*np.negative(below[:0:-1]), *above], np.float32) / np.float32(above[-1])


@cache
def _pairs_of_levels(device: str) -> Tensor:
    """Return the two levels that each byte encodes, [256, 2], cached for each device."""
    return paddle.to_tensor(nf4_levels()[np.stack(np.divmod(np.arange(256), 16), 1)])


def _normalize_by_absmax(blocks: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[Any]]:
    absmax = np.abs(blocks).max(-1, keepdims=True)
    return blocks / np.where(absmax > 0, absmax, np.float32(1)), absmax
