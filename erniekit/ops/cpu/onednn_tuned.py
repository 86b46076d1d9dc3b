"""The CPU's set of operations where Paddle brings oneDNN."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from erniekit.ops.attention import Attention, AttentionLayout
from erniekit.ops.cpu import mkl, onednn_elementwise, onednn_linear
from erniekit.ops.cpu import onednn_head as own_head
from erniekit.ops.cpu.arrays import FLOAT32, Array, array_of, blank
from erniekit.ops.cpu.onednn import gelu
from erniekit.ops.cpu.onednn_attention import ReplayedAttention
from erniekit.ops.cpu.onednn_tape import DecodeGraph, TracedTensor
from erniekit.ops.cpu.tuned import CpuOps

#: For fewer values, as in decoding, Paddle's kernels are done before oneDNN's have begun.
_FEWEST_VALUES = 1 << 16
_FEWEST_ROWS = 64


class OneDnnOps(CpuOps):
    """Only the operands of products are in `dtype`. Results and gradients are float32."""

    ways = dict.fromkeys(CpuOps.ways, "oneDNN") | {
        "attention": "blocks",
        "tower_attention": "tuned",
    }

    def __init__(self, dtype: str) -> None:
        self._dtype, self._generates = np.dtype(dtype), False
        self.reads_cache_in_place = bool(mkl.library())
        self._rounded_head: Callable[[], Array] | None = None

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        self._generates = True
        try:
            yield
        finally:
            self._generates = False

    def keep_head(self, head: Tensor) -> None:
        if self._dtype != FLOAT32:  # Not before its first use, which writes any trained rows.
            self._rounded_head = cache(partial(onednn_linear.weight_operand, head, self._dtype))

    def tape(self, rows: int, width: int, dim: int, *, interleaved: bool) -> DecodeGraph:
        return DecodeGraph(rows, width, dim, interleaved=interleaved)

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(hidden, TracedTensor):
            is_wide = weight.dtype == paddle.float32
            return hidden.linear(weight, bias, FLOAT32 if is_wide else self._dtype)
        if hidden.ndim != 2:
            rows = self.linear(hidden.flatten(0, -2), weight, bias)
            return rows.reshape([*hidden.shape[:-1], weight.shape[1]])
        if not hidden.shape[0]:
            return super().linear(hidden, weight, bias)
        if paddle.is_grad_enabled():
            return onednn_linear.Product.apply(hidden, weight, bias, self._dtype)
        dtype = self._dtype_for(hidden, weight)
        inputs = onednn_linear.shared_operand(hidden, dtype)
        return onednn_linear.product(inputs, onednn_linear.weight_operand(weight, dtype), bias)

    def product(
        self, left: Tensor, right: Tensor, transpose_x: bool = False, transpose_y: bool = False
    ) -> Tensor:
        first, second = (onednn_linear.operand(own, self._dtype) for own in (left, right))
        return onednn_linear.product(
            first.T if transpose_x else first, second.T if transpose_y else second
        )

    def cast(self, weight: Tensor, dtype: paddle.dtype) -> Tensor:
        if weight.dtype == paddle.bfloat16 or self._dtype == FLOAT32:
            return weight
        result, values = blank(weight.shape, self._dtype)
        values[:] = onednn_linear.weight_operand(weight, self._dtype)
        return result

    def _dtype_for(self, hidden: Tensor, weight: Tensor) -> np.dtype[Any]:
        """In decoding, to round a weight takes longer than its product."""
        is_decoding = self._generates and hidden.shape[0] < _FEWEST_ROWS
        return FLOAT32 if is_decoding and weight.dtype == paddle.float32 else self._dtype

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if isinstance(hidden, TracedTensor):
            return hidden.rms_norm(weight, epsilon)
        if hidden.ndim != 2 or not hidden.size or _is_slight(hidden):
            return super().rms_norm(hidden, weight, epsilon)
        squares = onednn_elementwise.mean_squares(hidden)
        result = onednn_elementwise.RMSNorm.apply(hidden, weight, squares, epsilon)
        if self._dtype == FLOAT32:  # In bfloat16, it is small enough to keep.
            make = partial(
                onednn_elementwise.normed, weight=weight, squares=squares, epsilon=epsilon
            )
            result.recipe = onednn_linear.Recompute(make, (hidden.contiguous(),))
        return result

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if isinstance(gate, TracedTensor):
            return gate.swiglu(up)
        if not gate.size:
            return super().swiglu(gate, up)
        if not paddle.is_grad_enabled():
            return onednn_elementwise.gated(gate, up)
        result = onednn_elementwise.SwiGLU.apply(gate, up)
        result.recipe = onednn_linear.Recompute(
            onednn_elementwise.gated, (gate.contiguous(), up.contiguous())
        )
        return result

    def _rotated(self, rows: Tensor, tables: tuple[Tensor, ...]) -> Tensor:
        if _is_slight(rows):
            return super()._rotated(rows, tables)
        return onednn_elementwise.Rotate.apply(rows, tables)

    def attention(self, layout: AttentionLayout) -> Attention:
        return ReplayedAttention(layout, self._dtype)

    def gelu(self, hidden: Tensor) -> Tensor:
        if paddle.is_grad_enabled():
            return super().gelu(hidden)
        result, values = blank(hidden.shape)
        gelu(array_of(hidden), values)
        return result

    def label_scores(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        return own_head.Head.apply(hidden, head, self._job(head, labels))

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        if not self._rounded_head:
            return super().logits(hidden, head)
        return onednn_linear.product(
            onednn_linear.operand(hidden, self._dtype), self._rounded_head().T
        )

    def label_results(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        return own_head.results(hidden, head, self._job(head, labels))

    def _job(self, head: Tensor, labels: Tensor) -> own_head.Job:
        chunks = self.chunks(labels.shape[0], head.shape[0])
        return own_head.Job(labels.numpy(), chunks, self._dtype, paddle.is_grad_enabled())


def _is_slight(tensor: Tensor) -> bool:
    return not paddle.is_grad_enabled() and tensor.size < _FEWEST_VALUES
