"""The back ends for CPUs with AVX2: on the oneDNN and MKL libraries in Paddle's wheel, and with our
compiled kernels besides."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np
import paddle
from paddle import Tensor

from erniekit.ops.attention import Attention, AttentionLayout, KVLayout
from erniekit.ops.cpu import (
    compiled,
    compiled_attention,
    decode_graph,
    layers,
    mkl,
    portable,
    threads,
)
from erniekit.ops.cpu.arrays import FLOAT32, Array, as_array, empty_tensor
from erniekit.ops.cpu.attention import OneDnnAttention, vision_attention
from erniekit.ops.cpu.decode_graph import TracedTensor
from erniekit.ops.cpu.gated_delta import CpuGatedDelta
from erniekit.ops.cpu.kernels import Call, Kernels
from erniekit.ops.cpu.kv_attention import InPlaceAttention
from erniekit.ops.cpu.logits import CpuLogits
from erniekit.ops.gated_delta import DeltaLayout, DeltaShape, GatedDelta
from erniekit.ops.quantization import Int8, QuantizedWeight
from erniekit.ops.reference import CapturedLayers, LayerFn, LoRAWeights, Ops, Rotate

#: For fewer rows, rounding a float32 weight takes longer than its matmul.
_MIN_ROWS_TO_ROUND = 64
#: The operations that are compiled only under `CompiledKernels.matches_onednn`.
_MOSTLY_MATMULS = ("attention", "tower_attention", "experts")


class OneDnnOps(Ops):
    """The CPU's fast path. Matmuls' operands are in `dtype`; results and gradients are float32."""

    implementations = dict.fromkeys(Ops.implementations, "oneDNN") | {
        "attention": "blocks",
        "tower_attention": "tuned",
    }
    tower_attention = staticmethod(vision_attention)
    map_images = staticmethod(threads.map_images)
    sum_by_token = staticmethod(threads.sum_by_token)
    logits_class = CpuLogits
    _kernels_class = Kernels
    #: For fewer values, as in decoding, Paddle's kernels are done before oneDNN's have begun.
    _min_values = 1 << 16

    def __init__(self, dtype: str) -> None:
        self._dtype, self._kernels = np.dtype(dtype), self._kernels_class(dtype)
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

    def capture_layers(
        self, layers: Sequence[LayerFn], rows: int, width: int, dim: int, *, interleaved: bool
    ) -> CapturedLayers | None:
        return decode_graph.capture(
            self._kernels, layers, rows, width, dim, interleaved=interleaved
        )

    def freeze_head(self, head: Tensor) -> None:
        if self._dtype != FLOAT32:  # It is rounded at its first use, which writes any trained rows.
            self._rounded_head = cache(partial(layers.weight_operand, self._kernels, head))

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
            return layers.Linear.apply(self._kernels, 1.0, hidden, weight, bias)
        kernels = self._kernels
        is_decoding = self._is_generating and hidden.shape[0] < _MIN_ROWS_TO_ROUND
        if is_decoding and weight.dtype == paddle.float32:
            return layers.matmul(kernels, as_array(hidden), as_array(weight), bias)
        inputs = layers.shared_operand(kernels, hidden)
        return layers.matmul(kernels, inputs, layers.weight_operand(kernels, weight), bias)

    def linear_with_lora(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, lora: LoRAWeights
    ) -> Tensor:
        is_matrix = isinstance(hidden, Tensor) and hidden.ndim == 2 and hidden.shape[0]
        if not is_matrix or self._is_generating:
            return super().linear_with_lora(hidden, weight, bias, lora)
        return layers.Linear.apply(self._kernels, lora.scale, hidden, weight, bias, lora.a, lora.b)

    def matmul(
        self, left: Tensor, right: Tensor, transpose_x: bool = False, transpose_y: bool = False
    ) -> Tensor:
        first = layers.operand(self._kernels, left)
        second = as_array(right) if self._dtype == FLOAT32 else layers.operand(self._kernels, right)
        first, second = first.T if transpose_x else first, second.T if transpose_y else second
        return layers.matmul(self._kernels, first, second)

    def cast(self, weight: Tensor, dtype: paddle.dtype) -> Tensor:
        if weight.dtype == paddle.bfloat16 or self._dtype == FLOAT32:
            return weight
        result, values = empty_tensor(weight.shape, self._dtype)
        values[:] = layers.weight_operand(self._kernels, weight)
        return result

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if isinstance(hidden, TracedTensor):
            return hidden.rms_norm(weight, epsilon)
        if hidden.ndim != 2:
            return self.rms_norm(hidden.flatten(0, -2), weight, epsilon).reshape(hidden.shape)
        if not hidden.size or self._is_small(hidden):
            return self._paddle_ops.rms_norm(hidden, weight, epsilon)
        result = layers.RMSNorm.apply(self._kernels, hidden, weight, epsilon)
        if self._dtype == FLOAT32:  # In bf16, the result is small enough to save.
            compute = partial(layers.rms_norm, self._kernels, weight, epsilon)
            layers.set_recompute(result, compute, hidden)
        return result

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if isinstance(gate, TracedTensor):
            return gate.swiglu(up)
        if not gate.size:
            return self._paddle_ops.swiglu(gate, up)
        if not paddle.is_grad_enabled():
            return layers.swiglu(self._kernels, gate, up)
        result = layers.SwiGLU.apply(self._kernels, gate, up)
        layers.set_recompute(result, partial(layers.swiglu, self._kernels), gate, up)
        return result

    def swiglu_derivatives(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return self._paddle_ops.swiglu_derivatives(gate, up)

    def gelu(self, hidden: Tensor) -> Tensor:
        if paddle.is_grad_enabled():
            return super().gelu(hidden)
        result, values = empty_tensor(hidden.shape)
        self._kernels.gelu(as_array(hidden), values)
        return result

    def rope(self, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Rotate:
        angles = np.stack([as_array(cos), as_array(sin)])

        def rotate(heads: Tensor) -> Tensor:
            return layers.RoPE.apply(self._kernels, heads, angles, interleaved)

        return lambda query, key: (rotate(query), rotate(key))

    def attention(self, layout: AttentionLayout) -> Attention:
        if layout.shape.has_sinks:
            return super().attention(layout)
        return OneDnnAttention(layout, self._dtype)

    def kv_attention(self, layout: KVLayout) -> Attention | None:
        return InPlaceAttention(layout) if mkl.library() and not layout.shape.has_sinks else None

    def gated_delta(self, layout: DeltaLayout, shape: DeltaShape) -> GatedDelta:
        return CpuGatedDelta(layout)

    def label_scores(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        job = self._head_job(head, labels)
        if not paddle.is_grad_enabled():
            return layers.label_results(hidden, head, job)[0]
        layer = layers.FrozenHeadLogprobs if head.stop_gradient else layers.TrainedHeadLogprobs
        return layer.apply(hidden, head, job)

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        if not self._rounded_head:
            return self._unrounded_logits(hidden, head)
        states = layers.operand(self._kernels, hidden)
        return layers.matmul(self._kernels, states, self._rounded_head().T)

    def label_results(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        return layers.label_results(hidden, head, self._head_job(head, labels))

    def _unrounded_logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        return self._paddle_ops.logits(hidden, head)

    def _head_job(self, head: Tensor, labels: Tensor) -> layers.HeadJob:
        chunks = self.chunks(labels.shape[0], head.shape[0])
        return layers.HeadJob(labels.numpy(), chunks, self._kernels)

    def _is_small(self, tensor: Tensor) -> bool:
        """Whether it has too few values for the kernels, in a pass without gradients."""
        return not paddle.is_grad_enabled() and tensor.size < self._min_values


class CompiledOps(OneDnnOps):
    """The same, with our compiled kernels wherever they are faster."""

    implementations = dict.fromkeys(Ops.implementations, "compiled") | {"label_scores": "oneDNN"}
    _kernels: compiled.CompiledKernels
    _kernels_class = compiled.CompiledKernels
    _min_values = 0

    def __init__(self, dtype: str) -> None:
        super().__init__(dtype)
        self.reads_bf16_in_place = self._kernels.matches_onednn and self._dtype == FLOAT32
        if not self._kernels.matches_onednn:
            kept = {key: OneDnnOps.implementations[key] for key in _MOSTLY_MATMULS}
            self.implementations = {**self.implementations, **kept}

    def quantize(self, kind: str, matrix: Array) -> QuantizedWeight:
        if kind == "wint8" and compiled.suits_int8_matmul(matrix.shape):
            return _CompiledInt8(matrix, self)
        return super().quantize(kind, matrix)

    def prepack(self, weight: Tensor) -> QuantizedWeight | None:
        return _PrepackedWeight(weight, self._kernels) if self.reads_bf16_in_place else None

    def attention(self, layout: AttentionLayout) -> Attention:
        if layout.shape.has_sinks or not self._kernels.matches_onednn:
            return super().attention(layout)
        return compiled_attention.ForestAttention(layout)

    def kv_attention(self, layout: KVLayout) -> Attention | None:
        return None if layout.shape.has_sinks else compiled_attention.CachedAttention(layout)

    def tower_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not self._kernels.matches_onednn:
            return vision_attention(query, key, value)
        return compiled_attention.vision_attention(query, key, value)

    def _unrounded_logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        if paddle.is_grad_enabled() or not hidden.size:
            return super()._unrounded_logits(hidden, self._paddle_ops.cast(head, hidden.dtype))
        return layers.matmul(self._kernels, as_array(hidden), as_array(head).T)


class _CompiledInt8(Int8):
    """In generation, it multiplies without a dequantised copy, and rounds its input to int16."""

    def __init__(self, matrix: Array, ops: CompiledOps) -> None:
        super().__init__(matrix)
        self._ops = ops
        codes, scales = as_array(self.codes), as_array(self.scales)
        self._bind = partial(ops._kernels.bind_int8_matmul, codes=codes, scales=scales)

    def linear(self, hidden: Tensor, matmul: Callable[..., Tensor]) -> Tensor:
        if self._ops._is_generating or isinstance(hidden, TracedTensor):
            return _multiplied(self._bind, hidden, self._height)
        return super().linear(hidden, matmul)


class _PrepackedWeight(QuantizedWeight):
    """A weight's exact values, in the order in which the matmul reads them.

    It stands where a quantised weight would, and only multiplies, without a gradient.
    """

    def __init__(self, weight: Tensor, kernels: compiled.CompiledKernels) -> None:
        self._outputs, panels = weight.shape[1], compiled.prepack(as_array(weight))
        self._bind = partial(kernels.bind_prepacked_matmul, panels=panels)

    def linear(self, hidden: Tensor, matmul: Callable[..., Tensor]) -> Tensor:
        return _multiplied(self._bind, hidden, self._outputs)


def _multiplied(bind: Callable[..., Call], hidden: Tensor, outputs: int) -> Tensor:
    """Run a matmul with a weight that `bind` has, or record it in a decode graph."""
    if isinstance(hidden, TracedTensor):
        return hidden.apply(bind, (hidden.shape[0], outputs))
    result, values = empty_tensor((*hidden.shape[:-1], outputs))
    if values.size:
        bind(as_array(hidden).reshape(-1, hidden.shape[-1]), result=values.reshape(-1, outputs))()
    return result
