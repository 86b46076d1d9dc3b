"""The layers of a decoder. They are built without values, which loading gives them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from erniekit.models.config import ModelConfig
from erniekit.models.inputs import RouterStats
from erniekit.ops import quantization
from erniekit.ops.attention import Attend
from erniekit.ops.gradient_checkpointing import gradient_checkpoint
from erniekit.ops.moe import Projection, TokenDispatch
from erniekit.ops.reference import Ops, Rotate


class ForwardContext(NamedTuple):
    """What all layers need to know about one batch."""

    rotate: Rotate
    attend: Attend
    #: By MoE layer. One that is recomputed reuses its routing, and does not wait for the host.
    dispatches: dict[int, TokenDispatch]
    router_stats: RouterStats | None = None
    #: Gradient checkpointing: a layer saves only its input, and runs again in the backward pass.
    gradient_checkpointing: bool = False


class Embedding(nn.Layer):
    """A [vocabulary, hidden] table: the embeddings, the LM head, or both."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = self.create_parameter([config.vocab_size, config.hidden_size], unset())

    def forward(
        self, op: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, labels: Tensor | None = None
    ) -> Tensor:
        """Call `op(inputs, table)`. Under ZeRO-3, the table is whole only within this call.

        `labels` are given where `op` computes their logprobs.
        """
        return op(inputs, self.weight)


class Linear(nn.Linear):
    """A linear layer that computes through the back end. Its weight may be quantised."""

    def __init__(self, inputs: int, outputs: int, bias: bool, ops: Ops) -> None:
        super().__init__(inputs, outputs, unset(), None if bias else False)
        self.ops = ops

    def forward(self, hidden: Tensor) -> Tensor:
        packed = get_quantized(self.weight)
        if not packed:
            return self.ops.linear(hidden, self.weight, self.bias)
        result = quantization.QuantizedMatmul.apply(hidden, packed, self.ops.matmul)
        return result if self.bias is None else result + self.bias


class GroupedLinear(nn.Layer):
    """A linear layer for each expert, [experts, out, in]."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = self.create_parameter([experts, outputs, inputs], unset())

    def forward(self, tokens: int) -> Projection:
        return Projection((self.weight,), packed=get_quantized(self.weight))


class RMSNorm(nn.Layer):
    """RMSNorm along the last axis, through the back end."""

    def __init__(self, width: int, epsilon: float, ops: Ops) -> None:
        super().__init__()
        self.weight = self.create_parameter([width], unset())
        self._epsilon, self._ops = epsilon, ops

    def forward(self, hidden: Tensor) -> Tensor:
        return self._ops.rms_norm(hidden, self.weight, self._epsilon)


class SelfAttention(nn.Layer):
    """Grouped-query attention with RoPE, and optionally a norm on queries and keys."""

    def __init__(self, config: ModelConfig, ops: Ops, number: int) -> None:
        super().__init__()
        self._config, self._number = config, number
        query_width = config.num_attention_heads * config.head_dim
        key_width = config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, query_width, config.qkv_bias, ops)
        self.k_proj = Linear(config.hidden_size, key_width, config.qkv_bias, ops)
        self.v_proj = Linear(config.hidden_size, key_width, config.qkv_bias, ops)
        self.o_proj = Linear(query_width, config.hidden_size, config.o_proj_bias, ops)
        if config.qk_norm:
            self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps, ops)
            self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps, ops)

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        length = hidden.shape[0]
        query, key, value = (
            projection(hidden).reshape([length, -1, self._config.head_dim])
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self._config.qk_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        # The keys are scaled, since they are smaller than the queries.
        key = scale(key, self._config.attention_score_multiplier)
        attended = context.attend(self._number, *context.rotate(query, key), value)
        return self.o_proj(attended.reshape([length, -1]))


class MLP(nn.Layer):
    """The SwiGLU feed-forward block."""

    def __init__(self, config: ModelConfig, ops: Ops, width: int) -> None:
        super().__init__()
        self._ops = ops
        self.gate_proj = Linear(config.hidden_size, width, config.mlp_bias, ops)
        self.up_proj = Linear(config.hidden_size, width, config.mlp_bias, ops)
        self.down_proj = Linear(width, config.hidden_size, config.mlp_bias, ops)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self._ops.swiglu(self.gate_proj(hidden), self.up_proj(hidden)))


class DecoderLayer(nn.Layer):
    """A pre-norm transformer layer: attention and a feed-forward block, each with a residual."""

    def __init__(
        self,
        config: ModelConfig,
        ops: Ops,
        number: int,
        feed_forward: Mapping[str, nn.Layer] | None = None,
    ) -> None:
        """`feed_forward` has layers, by name, that replace the MLP."""
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, ops)
        self.self_attn = SelfAttention(config, ops, number)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, ops)
        self._factor = config.residual_multiplier
        feed_forward = feed_forward or {"mlp": MLP(config, ops, config.intermediate_size)}
        for name, layer in feed_forward.items():
            self.add_sublayer(name, layer)

    def forward(
        self, hidden: Tensor, context: ForwardContext, output_rows: Tensor | None
    ) -> Tensor:
        """Return the states of `output_rows`, or of all positions if that is None."""
        if not context.gradient_checkpointing:
            return self._compute(hidden, context, output_rows)
        return gradient_checkpoint(self._compute, hidden, context, output_rows)

    def _compute(
        self, hidden: Tensor, context: ForwardContext, output_rows: Tensor | None
    ) -> Tensor:
        hidden = hidden + scale(self.self_attn(self.input_layernorm(hidden), context), self._factor)
        hidden, added = self._feed_forward(hidden, context, output_rows)
        return hidden + scale(added, self._factor)

    def _feed_forward(
        self, hidden: Tensor, context: ForwardContext, output_rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the residual of `output_rows`, and what the feed-forward block adds to it."""
        hidden = select_rows(output_rows, hidden)
        return hidden, self.mlp(self.post_attention_layernorm(hidden))


def select_rows(output_rows: Tensor | None, rows: Tensor) -> Tensor:
    return rows if output_rows is None else paddle.gather(rows, output_rows)


def scale(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values * factor


def set_quantized(weight: Tensor, packed: quantization.QuantizedWeight) -> None:
    """Give an empty parameter quantised values. It keeps its shape, and never gets memory.

    They are an attribute of the parameter, so that they follow it into a LoRA layer. Read them
    with `get_quantized`.
    """
    weight.packed = packed


def get_quantized(weight: Tensor) -> quantization.QuantizedWeight | None:
    """Return the values of a quantised weight, or None for any other."""
    return getattr(weight, "packed", None)


def place(root: nn.Layer, path: str, layer: nn.Layer) -> None:
    """Add `layer` under a dotted path, with empty layers on the way."""
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_sublayer(parent, nn.Layer())
        root = getattr(root, parent)
    root.add_sublayer(name, layer)


def unset() -> Any:
    """Return the attributes of a parameter whose values come from loading."""
    return paddle.ParamAttr(initializer=nn.initializer.Constant(0))
