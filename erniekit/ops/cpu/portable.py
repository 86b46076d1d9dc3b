"""The back end for CPUs without AVX2 or oneDNN: float32, on Paddle's own kernels.

Paddle's CPU kernels for broadcasts, reductions and their gradients run on one thread and are
slow. The backward passes here use matmuls and same-shape operations in their place. `OneDnnOps`
calls some of this too, for inputs that are too small for oneDNN.
"""

import itertools
import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, _C_ops
from paddle.autograd import PyLayer
from paddle.nn import functional

from erniekit.ops.attention import Attend, Attention, AttentionLayout, additive_mask, only_needed
from erniekit.ops.cpu import layers, threads
from erniekit.ops.cpu.arrays import as_tensor, upcast
from erniekit.ops.cpu.attention import attention_blocks, vision_attention
from erniekit.ops.cpu.gated_delta import CpuGatedDelta
from erniekit.ops.cpu.kernels import swap_matrix
from erniekit.ops.cpu.logits import CpuLogits
from erniekit.ops.cpu.threads import partition, run_on_threads
from erniekit.ops.gated_delta import DeltaLayout, DeltaShape, GatedDelta
from erniekit.ops.reference import Ops, Rotate


class PortableCpuOps(Ops):
    """The operations of a CPU that cannot use oneDNN."""

    implementations = dict.fromkeys(Ops.implementations, "tuned") | {"attention": "blocks"}
    tower_attention = staticmethod(vision_attention)
    map_images = staticmethod(threads.map_images)
    sum_by_token = staticmethod(threads.sum_by_token)
    logits_class = CpuLogits

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.dtype != paddle.bfloat16:
            return super().linear(hidden, weight, bias)
        result = _UpcastMatmul.apply(hidden, weight)
        return result if bias is None else result + bias

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if hidden.ndim != 2:
            return self.rms_norm(hidden.flatten(0, -2), weight, epsilon).reshape(hidden.shape)
        if paddle.is_grad_enabled():
            return _RMSNorm.apply(hidden, weight, epsilon)
        # An outer product stands in for two broadcasts.
        return paddle.matmul(_inverse_rms(hidden, epsilon), weight.unsqueeze(0)) * hidden

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if paddle.is_grad_enabled():
            return _SwiGLU.apply(gate, up)
        half = gate * 0.5  # Paddle's tanh is twice as fast as its sigmoid.
        return paddle.tanh(half).multiply_(half).add_(half).multiply_(up)

    def swiglu_derivatives(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        # Paddle's own gradient of SiLU is NaN below -88, which a real model's experts reach.
        sigmoid = paddle.tanh(gate * 0.5).scale_(0.5, 0.5)
        activated = gate * sigmoid
        return _gate_derivative(sigmoid, activated, up), activated

    def rope(self, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Rotate:
        dim = cos.shape[1]
        swap = as_tensor(swap_matrix(dim, interleaved))

        @cache
        def tables(heads: int) -> tuple[Tensor, ...]:
            # A row for each head, since broadcasting one in every layer is slower.
            return *(table.tile([1, heads]).reshape([-1, dim]) for table in (cos, sin)), swap

        def rotate(heads: Tensor) -> Tensor:
            rows = _RoPE.apply(heads.reshape([-1, dim]), tables(heads.shape[1]))
            return rows.reshape(heads.shape)

        return lambda query, key: (rotate(query), rotate(key))

    def attention(self, layout: AttentionLayout) -> Attention:
        if layout.shape.window or layout.shape.has_sinks:
            return super().attention(layout)
        return _BlockAttention(layout)

    def gated_delta(self, layout: DeltaLayout, shape: DeltaShape) -> GatedDelta:
        return CpuGatedDelta(layout)

    def cast(self, weight: Tensor, dtype: paddle.dtype) -> Tensor:
        return upcast(weight) if weight.dtype == paddle.bfloat16 else weight

    def label_scores(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        slices = self.chunks(hidden.shape[0], head.shape[0])
        chunks = [(rows, labels[rows].unsqueeze(1)) for rows in slices]
        kept = layers.KEPT_CHUNKS if paddle.is_grad_enabled() else 0
        return _LabelLogprobs.apply(hidden, head, chunks, kept)

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        if 10 < hidden.shape[0] < 64:  # For these, MKL is twice as fast the other way round.
            return paddle.matmul(head, hidden, transpose_y=True).transpose([1, 0]).contiguous()
        return super().logits(hidden, head)

    def _chunk_results(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        _, logprobs, gaps = _score_chunk(logits, labels)
        return logprobs.flatten(), (gaps == 0).astype("float32").flatten()


class _UpcastMatmul(PyLayer):
    """A matmul with a frozen bf16 weight. It saves neither the upcast weight nor the input."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return paddle.matmul(hidden, upcast(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return paddle.matmul(gradient, upcast(ctx.weight), transpose_y=True), None


def _inverse_rms(hidden: Tensor, epsilon: float) -> Tensor:
    width = hidden.shape[-1]
    mean_square = paddle.matmul(hidden * hidden, paddle.full([width, 1], 1 / width))
    return paddle.rsqrt(mean_square + epsilon)


class _RMSNorm(PyLayer):
    """RMSNorm on [rows, width]."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse = _inverse_rms(hidden, epsilon)
        normed = hidden * inverse
        ctx.save_for_backward(normed, inverse, weight)
        ctx.needs_grad = (not hidden.stop_gradient, not weight.stop_gradient)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        normed, inverse, weight = ctx.saved_tensor()
        rows, width = normed.shape
        product = gradient * normed
        hidden_grad = weight_grad = None
        if ctx.needs_grad[0]:
            along = paddle.matmul(product, weight.unsqueeze(1) / width)
            hidden_grad = (gradient * weight).subtract_(normed * along) * inverse
        if ctx.needs_grad[1]:
            weight_grad = paddle.matmul(paddle.ones([rows]), product)
        return hidden_grad, weight_grad


class _SwiGLU(PyLayer):
    """`silu(gate) * up`."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        sigmoid = functional.sigmoid(gate)
        activated = gate * sigmoid
        ctx.save_for_backward(sigmoid, activated, up)
        return activated * up

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        sigmoid, activated, up = ctx.saved_tensor()
        return _gate_derivative(sigmoid, activated, up).multiply_(gradient), gradient * activated


def _gate_derivative(sigmoid: Tensor, activated: Tensor, up: Tensor) -> Tensor:
    return (activated + sigmoid).subtract_(activated * sigmoid).multiply_(up)


class _RoPE(PyLayer):
    """RoPE on rows of single heads. The matrix `swap` takes each pair (a, b) to (-b, a)."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, tables: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        ctx.tables = cos, sin, swap = tables
        return paddle.matmul(heads, swap).multiply_(sin).add_(heads * cos)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        cos, sin, swap = ctx.tables
        return (gradient * cos).subtract_(paddle.matmul(gradient, swap).multiply_(sin))


def _score_chunk(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return all probabilities, the labels' logprobs, and how far each is below the largest."""
    probabilities = functional.softmax(logits)
    # Paddle's CPU softmax clips at 64 below the largest logit, so a label's own probability can be
    # wrong. The likeliest token's is exact, and gives the normaliser.
    largest, of_labels = logits.max(1, keepdim=True), logits.index_sample(labels)
    normaliser = largest - probabilities.max(1, keepdim=True).log()
    return probabilities, of_labels - normaliser, largest - of_labels


class _LabelLogprobs(PyLayer):
    """The LM head and the labels' logprobs, in chunks, so that all logits never exist at once."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, chunks: list[tuple[slice, Tensor]], kept: int
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.chunks, ctx.kept, ctx.trains_weight = chunks, {}, not weight.stop_gradient
        results = []
        for number, (rows, labels) in enumerate(chunks):
            probabilities, result, _ = _score_chunk(
                paddle.matmul(hidden[rows], weight, transpose_y=True), labels
            )
            results.append(result)
            if number < kept:
                ctx.kept[number] = probabilities
        return paddle.concat(results).flatten()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = ctx.saved_tensor()
        hidden_grad, weight_grad = [], None
        for number, (rows, labels) in enumerate(ctx.chunks):
            grads = ctx.kept.pop(number, None)
            if grads is None:
                grads = functional.softmax(paddle.matmul(hidden[rows], weight, transpose_y=True))
            # With its default broadcast, this would copy all the probabilities.
            grads.put_along_axis_(labels, grads.index_sample(labels) - 1, 1, broadcast=False)
            # The gradient scales the small side of each matmul, not the logits.
            scale = -gradient[rows].unsqueeze(1)
            hidden_grad.append(paddle.matmul(grads, weight) * scale)
            if ctx.trains_weight:
                part = paddle.matmul(grads, hidden[rows] * scale, transpose_x=True)
                weight_grad = part if weight_grad is None else weight_grad.add_(part)
        return paddle.concat(hidden_grad), weight_grad


class _BlockAttention:
    """One batch's attention over a forest, in blocks.

    The query heads of a group are more rows of one matrix, so their keys are never repeated.
    """

    def __init__(self, layout: AttentionLayout) -> None:
        until = layout.visible_until
        self._heads = heads, kv_heads = layout.shape.heads, layout.shape.kv_heads
        queries, keys = zip(*attention_blocks(until))
        self._query_counts, self._key_counts = list(map(len, queries)), list(map(len, keys))
        query_rows = _rows_by_head(queries, heads)
        self.arrays = {
            "queries": np.concatenate(queries),
            "keys": np.concatenate(keys),
            "keys_until": until[np.concatenate(keys)],
            "query_rows": query_rows,
            "key_rows": _rows_by_head(keys, kv_heads),
            "original_rows": np.argsort(query_rows),
        }

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        heads, kv_heads = self._heads
        places = [tensors["queries"].split(self._query_counts)]
        places += [tensors[name].split(self._key_counts) for name in ("keys", "keys_until")]
        masks = [additive_mask(*block).tile([heads // kv_heads, 1]) for block in zip(*places)]
        query_rows = tensors["query_rows"].split([n * heads for n in self._query_counts])
        key_rows = tensors["key_rows"].split([n * kv_heads for n in self._key_counts])
        parts = list(map(_Part, itertools.count(), query_rows, key_rows, masks))
        queues = partition(parts, lambda part: math.prod(part.mask.shape))
        work = _Work(queues, tensors["original_rows"], kv_heads)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            dim = query.shape[-1]
            # The scale goes on the keys, which are smaller than the queries.
            rows = (part.reshape([-1, dim]) for part in (query, key * dim**-0.5, value))
            return _Attention.apply(*rows, work).reshape(query.shape)

        return attend


class _Part(NamedTuple):
    """A block on the device."""

    number: int
    query_rows: Tensor
    key_rows: Tensor
    mask: Tensor


class _Work(NamedTuple):
    """What all layers need to compute one batch's blocks."""

    #: The parts of each thread.
    queues: list[list[_Part]]
    original_rows: Tensor
    kv_heads: int

    def gather(self, rows: Tensor, places: Tensor) -> Tensor:
        return paddle.gather(rows, places).reshape([self.kv_heads, -1, rows.shape[1]])

    def joined(self, by_part: dict[int, Tensor]) -> Tensor:
        rows = paddle.concat([by_part[number].flatten(0, 1) for number in range(len(by_part))])
        return paddle.gather(rows, self.original_rows)


class _Attention(PyLayer):
    """One layer's attention. The backward pass recomputes the scores, which would fill memory."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, work: _Work) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.work = work
        ctx.needs_grad = [not tensor.stop_gradient for tensor in (query, key, value)]
        attended = {}

        def attend(queue: list[_Part]) -> None:
            for number, query_rows, key_rows, mask in queue:
                weights = _weights(work.gather(query, query_rows), work.gather(key, key_rows), mask)
                attended[number] = paddle.matmul(weights, work.gather(value, key_rows))

        run_on_threads(attend, work.queues, len(work.queues))
        return work.joined(attended)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensor()
        work = ctx.work
        query_grads = {}

        def attend_backward(queue: list[_Part]) -> list[Tensor]:
            totals = [paddle.zeros_like(key), paddle.zeros_like(value)]
            for number, query_rows, key_rows, mask in queue:
                queries, grads = (work.gather(rows, query_rows) for rows in (query, gradient))
                keys, values = (work.gather(rows, key_rows) for rows in (key, value))
                weights = _weights(queries, keys, mask)
                weight_grads = paddle.matmul(grads, values, transpose_y=True)
                score_grads = _C_ops.softmax_grad(weights, weight_grads, -1)
                query_grads[number] = paddle.matmul(score_grads, keys)
                for total, left, right in zip(totals, (score_grads, weights), (queries, grads)):
                    grad = paddle.matmul(left, right, transpose_x=True)
                    total.index_add_(key_rows, 0, grad.flatten(0, 1))
            return totals

        by_worker = run_on_threads(attend_backward, work.queues, len(work.queues))
        key_grad, value_grad = (paddle.add_n(list(totals)) for totals in zip(*by_worker))
        return only_needed((work.joined(query_grads), key_grad, value_grad), ctx.needs_grad)


def _weights(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    return functional.softmax(paddle.matmul(queries, keys, transpose_y=True).add_(mask))


def _rows_by_head(blocks: Any, heads: int) -> NDArray[np.int64]:
    """Return the rows of a [positions x heads, dim] matrix, block by block and head by head."""
    offsets = np.arange(heads)[:, None]
    return np.concatenate([(positions * heads + offsets).ravel() for positions in blocks])
