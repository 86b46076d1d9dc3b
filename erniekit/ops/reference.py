"""The interface of a back end, implemented in plain Paddle, which every device can run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import paddle
from numpy.typing import NDArray
from paddle import Tensor, _C_ops
from paddle.nn import functional

from erniekit.ops import attention
from erniekit.ops.attention import Attend, Attention, AttentionLayout, KVLayout
from erniekit.ops.gated_delta import DeltaLayout, DeltaShape, GatedDelta, ReferenceGatedDelta
from erniekit.ops.gradient_checkpointing import gradient_checkpoint
from erniekit.ops.logits import Logits
from erniekit.ops.moe import SWIGLU, GatedActivation, Projection, run_experts
from erniekit.ops.moe_dispatch import ExpertSpan, TokenDispatch
from erniekit.ops.quantization import QUANTIZED_TYPES, QuantizedWeight

#: The head makes this many logits at a time, so that all of them never exist at once.
CHUNK_LOGITS = 1 << 25

#: Takes queries and keys, [positions, heads, dim], and returns them rotated.
Rotate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
#: Takes the queries, keys and values of several grids, one grid after the other.
AttendInGrids = Callable[[Tensor, Tensor, Tensor], Tensor]
#: A decoder layer, from its input, RoPE and attention to its output.
LayerFn = Callable[[Tensor, Rotate, Attend], Tensor]
#: All decoder layers at once. Takes their input, RoPE's cos and sin, and the attention.
CapturedLayers = Callable[[Tensor, Tensor, Tensor, Attend], Tensor]


class LoRAWeights(NamedTuple):
    """A linear layer's adapter, which adds `scale * hidden @ a @ b`."""

    a: Tensor
    b: Tensor
    scale: float


class Ops:
    """The reference back end. The others subclass it, and override what they do faster.

    No operation may choose its implementation by the batch: ZeRO stages 2 and 3 send each gradient
    as it is computed, so all ranks must compute them in one order.
    """

    #: Operation -> how this back end implements it, for reports.
    implementations: Mapping[str, str] = {
        **dict.fromkeys(("rms_norm", "swiglu", "rope"), "reference"),
        "attention": "dense",
        "tower_attention": "blocks",
        "experts": "reference",
        "label_scores": "reference",
    }
    #: A chunk of the head has at least this many labels, whatever the vocabulary.
    min_chunk_labels = 1
    #: The operations with which tokens are sampled from a pass's logits.
    logits_class = Logits
    #: Whether one call multiplies for all of a layer's experts.
    has_grouped_matmul = False
    #: Whether one call updates many weights.
    has_fused_adamw = False
    #: Whether a float32 matmul takes a bf16 weight as it is, and is no slower for that.
    reads_bf16_in_place = False
    #: A frozen vision encoder takes grids together up to this many patches. 0 for one at a time.
    patches_per_pass = 0

    def inference_mode(self) -> AbstractContextManager[None]:
        """Mark generation's passes, in which a kernel may be chosen by the batch's size."""
        return nullcontext()

    def capture_layers(
        self, layers: Sequence[LayerFn], rows: int, width: int, dim: int, *, interleaved: bool
    ) -> CapturedLayers | None:
        """Capture the layers for decoding `rows` tokens at a time, as a CUDA graph would.

        `width` is the hidden size and `dim` that of a head. None means that this back end cannot,
        and the ordinary forward pass is used.
        """
        return None

    def freeze_head(self, head: Tensor) -> None:
        """Declare that the LM head never changes again, so `logits` may cache a copy of it."""

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply [positions, in] by [in, out], and add the bias."""
        if bias is None:  # Paddle's linear looks a flag up, which costs a small matmul.
            return paddle.matmul(hidden, weight)
        return functional.linear(hidden, weight, bias)

    def lora_update(self, hidden: Tensor, lora: LoRAWeights) -> Tensor:
        """Return what an adapter adds to a linear layer's result."""
        # The scale goes on the smallest tensor.
        return self.linear(self.linear(hidden, lora.a) * lora.scale, lora.b)

    def linear_with_lora(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, lora: LoRAWeights
    ) -> Tensor:
        return self.linear(hidden, weight, bias) + self.lora_update(hidden, lora)

    def quantize(self, kind: str, matrix: NDArray[Any]) -> QuantizedWeight:
        """Quantise a linear layer's [out, in] matrix. `kind` is a `compute_type`."""
        return QUANTIZED_TYPES[kind](matrix)

    def prepack(self, weight: Tensor) -> QuantizedWeight | None:
        """Return a linear layer's weight in a layout that generates faster, if there is one."""
        return None

    def matmul(
        self, left: Tensor, right: Tensor, transpose_x: bool = False, transpose_y: bool = False
    ) -> Tensor:
        """Multiply two matrices, where no gradient is needed."""
        return paddle.matmul(left, right, transpose_x, transpose_y)

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalise along the last axis."""
        with paddle.amp.auto_cast(False):
            upcast = hidden.astype("float32")
            normed = upcast * paddle.rsqrt(upcast.square().mean(-1, keepdim=True) + epsilon)
        return normed.astype(weight.dtype) * weight

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def swiglu_derivatives(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """Return the derivatives of `swiglu` with respect to `gate` and to `up`."""
        activated = functional.silu(gate)
        return _C_ops.silu_grad(gate, activated, up), activated

    def rope(self, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Rotate:
        """Prepare RoPE for all layers of one batch. `cos` and `sin` are [positions, dim].

        Channels rotate in pairs: neighbours if `interleaved`, and otherwise one from each half.
        """

        @cache
        def tables(dtype: paddle.dtype) -> list[Tensor]:
            return [table.unsqueeze(1).astype(dtype) for table in (cos, sin)]

        def rotate(heads: Tensor) -> Tensor:
            pairs = heads.reshape([-1, 2]) if interleaved else heads
            first, second = pairs.split(2, axis=-1)
            swapped = paddle.concat([-second, first], axis=-1).reshape(heads.shape)
            cast_cos, cast_sin = tables(heads.dtype)
            return heads * cast_cos + swapped * cast_sin

        return lambda query, key: (rotate(query), rotate(key))

    def attention(self, layout: AttentionLayout) -> Attention:
        """Prepare the causal attention of one batch.

        A back end leaves to this what it has no kernel for, such as sinks.
        """
        return _DenseAttention(layout)

    def kv_attention(self, layout: KVLayout) -> Attention | None:
        """Prepare attention over the KV cache. With None, `kv_attention.py` gathers from it."""
        return None

    def gated_delta(self, layout: DeltaLayout, shape: DeltaShape) -> GatedDelta:
        """Prepare the gated delta rule of one batch."""
        return ReferenceGatedDelta(layout, shape.kernel_size)

    def tower_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute a vision encoder's attention within one grid, on [patches, heads, dim]."""
        return attention.bidirectional_attention(query, key, value)

    def varlen_attention(self, sizes: Sequence[int], head_dim: int) -> AttendInGrids | None:
        """Prepare `tower_attention` for many grids in one call, or return None if it cannot."""
        return None

    def gelu(self, hidden: Tensor) -> Tensor:
        """Apply GELU in its tanh approximation."""
        return functional.gelu(hidden, approximate=True)

    def map_images(
        self,
        compute: Callable[[Any], Tensor],
        jobs: list[Any],
        sizes: list[int],
        *,
        batch_invariant: bool,
    ) -> list[Tensor]:
        """Encode images of `sizes` patches without gradients, in parallel if that is faster.

        With `batch_invariant`, no bit of a result may depend on what the other jobs are.
        """
        with paddle.no_grad():
            return list(map(compute, jobs))

    def dispatch(self, chosen: Tensor, experts: int) -> TokenDispatch:
        """Sort the experts that tokens have chosen, [tokens, top k]. This waits for the device."""
        return TokenDispatch.sorted_on_host(chosen.numpy(), experts)

    def experts(
        self,
        hidden: Tensor,
        weights: Tensor,
        dispatch: TokenDispatch,
        first: Projection,
        last: Projection,
        activation: GatedActivation = SWIGLU,
    ) -> Tensor:
        """Run an MoE layer's routed experts. See `run_experts`."""
        return run_experts(self, hidden, weights, dispatch, first, last, activation)

    def sum_by_token(
        self, dispatch: TokenDispatch, compute: Callable[[ExpertSpan, Tensor], Tensor]
    ) -> Tensor:
        """Sum each token's pairs. `compute` takes a span and its tokens, and returns their rows.

        Adding by index would leave the order, and so the rounding, to an accelerator's threads.
        """
        rows = paddle.gather(compute(dispatch.whole(), dispatch.tokens), dispatch.original)
        return rows.reshape([dispatch.length, dispatch.per_token, -1]).sum(1)

    def cast(self, weight: Tensor, dtype: paddle.dtype) -> Tensor:
        """Cast a weight for one `matmul` with inputs of `dtype`, without a gradient."""
        return weight if weight.dtype == dtype else weight.astype(dtype)

    def label_scores(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        """Return each label's logprob, from [positions, hidden] and [vocabulary, hidden]."""
        run: Callable[..., Tensor] = self._chunk_logprobs
        if paddle.is_grad_enabled():
            run = partial(gradient_checkpoint, self._chunk_logprobs, is_random=False)
        labels = labels.unsqueeze(1)
        chunks = self.chunks(hidden.shape[0], head.shape[0])
        return paddle.concat([run(hidden[rows], head, labels[rows]) for rows in chunks])

    def summed_label_scores(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        """Return `label_scores` for a loss that gives each of them the same gradient."""
        return self.label_scores(hidden, head, labels)

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        return paddle.matmul(hidden, head, transpose_y=True)

    def label_results(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        """Return [2, labels] for evaluation: the logprobs, and 1 where a label is top-1."""
        chunks = self.chunks(hidden.shape[0], head.shape[0])
        labels = labels.unsqueeze(1)
        parts = [
            self._chunk_results(self.logits(hidden[rows], head), labels[rows]) for rows in chunks
        ]
        return paddle.stack([paddle.concat(list(part)) for part in zip(*parts)])

    def _chunk_logprobs(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        return _logprobs(self.logits(hidden, head).astype("float32"), labels)

    def _chunk_results(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits.astype("float32")
        misses = (logits.argmax(1) != labels.flatten()).astype("float32")
        return _logprobs(logits, labels), 1 - misses

    def chunks(self, labels: int, vocabulary: int) -> list[slice]:
        """Divide the labels into the chunks that the head takes at a time."""
        rows = self.labels_per_chunk(vocabulary)
        return [slice(start, start + rows) for start in range(0, labels, rows)]

    @classmethod
    def labels_per_chunk(cls, vocabulary: int) -> int:
        return max(cls.min_chunk_labels, CHUNK_LOGITS // vocabulary)


class SoftCappedHead(Ops):
    """The reference's operations on the LM head, for logits that are capped as c tanh(x / c)."""

    def __init__(self, ops: Ops, cap: float) -> None:
        """`ops` is the model's back end, whose chunks this keeps."""
        self._ops, self._cap = ops, cap

    def chunks(self, labels: int, vocabulary: int) -> list[slice]:
        return self._ops.chunks(labels, vocabulary)

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        logits = super().logits(hidden, head).astype("float32")
        with paddle.amp.auto_cast(False):
            return paddle.tanh(logits * (1 / self._cap)) * self._cap


def _logprobs(logits: Tensor, labels: Tensor) -> Tensor:
    with paddle.amp.auto_cast(False):
        return -functional.cross_entropy(logits, labels, reduction="none").flatten()


class _DenseAttention:
    """Attention that computes the whole square of each pack, under a dense mask."""

    def __init__(self, layout: AttentionLayout) -> None:
        self._sizes, self._window = layout.sizes, layout.shape.window
        self.arrays = {"visible_until": layout.visible_until}
        if self._window:
            self.arrays["depths"] = layout.depths()

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        until = tensors["visible_until"]
        places = paddle.arange(until.shape[0]).split(self._sizes)
        masks = list(map(attention.additive_mask, places, places, until.split(self._sizes)))
        if self._window:
            for number, depths in enumerate(tensors["depths"].split(self._sizes)):
                is_too_far = depths.unsqueeze(1) >= depths + self._window
                masks[number] += is_too_far.astype("float32") * attention.MASKED_SCORE

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
        ) -> Tensor:
            keys, values = (
                attention.by_head(part).split(self._sizes, axis=1) for part in (key, value)
            )
            attend_pack = partial(attention.attend_by_group, sinks=sinks)
            packs = map(attend_pack, query.split(self._sizes), keys, values, masks)
            return paddle.concat(list(packs))

        return attend
