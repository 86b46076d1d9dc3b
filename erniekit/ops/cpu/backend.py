"""The back end for CPUs with AVX2, on the oneDNN and MKL libraries in Paddle's wheel."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from erniekit.ops.attention import Attention, AttentionLayout, KVLayout
from erniekit.ops.cpu import decode_graph, layers, mkl, onednn, portable, threads
from erniekit.ops.cpu.arrays import FLOAT32, Array, as_array, empty_tensor
from erniekit.ops.cpu.attention import OneDnnAttention, vision_attention
from erniekit.ops.cpu.decode_graph import TracedTensor
from erniekit.ops.cpu.gated_delta import CpuGatedDelta
from erniekit.ops.cpu.kv_attention import InPlaceAttention
from erniekit.ops.cpu.logits import CpuLogits
from erniekit.ops.gated_delta import DeltaLayout, DeltaShape, GatedDelta
from erniekit.ops.reference import Ops, Rotate

#: For fewer values, as in decoding, Paddle's kernels are done before oneDNN's have begun.
_MIN_VALUES = 1 << 16
#: For fewer rows, rounding a float32 weight takes longer than its matmul.
_MIN_ROWS_TO_ROUND = 64


class OneDnnOps(Ops):
    """The CPU's fast path. Matmuls' operands are in `dtype`; results and gradients are float32."""

    implementations = dict.fromkeys(Ops.implementations, "oneDNN") | {
        "attention": "blocks",
        "tower_attention": "tuned",
    }
    tower_attention = staticmethod(vision_attention)
    map_images = staticmethod(threads.map_images)
    sum_by_token = staticmethod(threads.sum_by_token)
    capture_layers = staticmethod(decode_graph.capture)
    logits_class = CpuLogits

    def __init__(self, dtype: str) -> None:
        self._dtype = np.dtype(dtype)
        self._is_generating = False
        self._rounded_head: Callable[[], Array] | None = None
        #: For empty and small inputs, and wherever oneDNN has nothing faster.
        self._paddle_ops = portable.PortableCpuOps()

    @contextlib.contextmanager
    def inference_mode(self) -> Iterator[None]:
        self._is_generating = True
        try:
            yield
        finally:
            self._is_generating = False

    def freeze_head(self, head: Tensor) -> None:
        if self._dtype != FLOAT32:  # It is rounded at its first use, which writes any trained rows.
            self._rounded_head = cache(partial(layers.weight_operand, head, self._dtype))

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(hidden, TracedTensor):
            dtype = FLOAT32 if weight.dtype == paddle.float32 else self._dtype
            return hidden.linear(weight, bias, dtype)
        if hidden.ndim != 2:
            rows = self.linear(hidden.flatten(0, -2), weight, bias)
            return rows.reshape([*hidden.shape[:-1], weight.shape[1]])
        if not hidden.shape[0]:
            return self._paddle_ops.linear(hidden, weight, bias)
        if paddle.is_grad_enabled():
            return layers.Linear.apply(hidden, weight, bias, self._dtype)
        is_decoding = self._is_generating and hidden.shape[0] < _MIN_ROWS_TO_ROUND
        dtype = FLOAT32 if is_decoding and weight.dtype == paddle.float32 else self._dtype
        inputs = layers.shared_operand(hidden, dtype)
        return layers.matmul(inputs, layers.weight_operand(weight, dtype), bias)

    def matmul(
        self, left: Tensor, right: Tensor, transpose_x: bool = False, transpose_y: bool = False
    ) -> Tensor:
        first, second = (layers.operand(matrix, self._dtype) for matrix in (left, right))
        return layers.matmul(first.T if transpose_x else first, second.T if transpose_y else second)

    def cast(self, weight: Tensor, dtype: paddle.dtype) -> Tensor:
        if weight.dtype == paddle.bfloat16 or self._dtype == FLOAT32:
            return weight
        result, values = empty_tensor(weight.shape, self._dtype)
        values[:] = layers.weight_operand(weight, self._dtype)
        return result

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if isinstance(hidden, TracedTensor):
            return hidden.rms_norm(weight, epsilon)
        if hidden.ndim != 2:
            return self.rms_norm(hidden.flatten(0, -2), weight, epsilon).reshape(hidden.shape)
        if not hidden.size or _is_small(hidden):
            return self._paddle_ops.rms_norm(hidden, weight, epsilon)
        squares = layers.mean_squares(hidden)
        result = layers.RMSNorm.apply(hidden, weight, squares, epsilon)
        if self._dtype == FLOAT32:  # In bf16, the result is small enough to save.
            compute = partial(layers.rms_norm, weight=weight, squares=squares, epsilon=epsilon)
            layers.set_recompute(result, compute, hidden)
        return result

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if isinstance(gate, TracedTensor):
            return gate.swiglu(up)
        if not gate.size:
            return self._paddle_ops.swiglu(gate, up)
        if not paddle.is_grad_enabled():
            return layers.swiglu(gate, up)
        result = layers.SwiGLU.apply(gate, up)
        layers.set_recompute(result, layers.swiglu, gate, up)
        return result

    def swiglu_derivatives(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return self._paddle_ops.swiglu_derivatives(gate, up)

    def gelu(self, hidden: Tensor) -> Tensor:
        if paddle.is_grad_enabled():
            return super().gelu(hidden)
        result, values = empty_tensor(hidden.shape)
        onednn.gelu(as_array(hidden), values)
        return result

    def rope(self, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Rotate:
        def rotate_rows(rows: Tensor, tables: Any) -> Tensor:
            kernel = portable.RoPE if _is_small(rows) else layers.RoPE
            return kernel.apply(rows, tables)

        return layers.build_rope(cos, sin, interleaved, rotate_rows)

    def attention(self, layout: AttentionLayout) -> Attention:
        if layout.shape.has_sinks:
            return super().attention(layout)
        return OneDnnAttention(layout, self._dtype)

    def kv_attention(self, layout: KVLayout) -> Attention | None:
        return InPlaceAttention(layout) if mkl.library() and not layout.shape.has_sinks else None

    def gated_delta(self, layout: DeltaLayout, shape: DeltaShape) -> GatedDelta:
        return CpuGatedDelta(layout)

    def label_scores(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        return layers.LabelLogprobs.apply(hidden, head, self._head_job(head, labels))

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        if not self._rounded_head:
            return self._paddle_ops.logits(hidden, head)
        return layers.matmul(layers.operand(hidden, self._dtype), self._rounded_head().T)

    def label_results(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        return layers.label_results(hidden, head, self._head_job(head, labels))

    def _head_job(self, head: Tensor, labels: Tensor) -> layers.HeadJob:
        chunks = self.chunks(labels.shape[0], head.shape[0])
        return layers.HeadJob(labels.numpy(), chunks, self._dtype, paddle.is_grad_enabled())


def _is_small(tensor: Tensor) -> bool:
    """Whether it has too few values for oneDNN, in a pass without gradients."""
    return not paddle.is_grad_enabled() and tensor.size < _MIN_VALUES
