"""The layers of a decoder. They are built without values, which loading gives them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from erniekit.models.config import ModelConfig
from erniekit.models.routing import Routing
from erniekit.ops import quantization
from erniekit.ops.attention import Attend
from erniekit.ops.moe import Projection
from erniekit.ops.reference import Ops, Rotate, gradient_checkpoint


class ForwardContext(NamedTuple):
    """What all layers need to know about a batch's positions."""

    rotate: Rotate
    attend: Attend
    routing: Routing
    #: Whether a layer keeps only its input, and computes again in the backward pass.
    recomputes: bool = False


class Embedding(nn.Layer):
    """[vocabulary, hidden]: the embeddings, the head, or both."""

    def __init__(self, shape: ModelConfig) -> None:
        super().__init__()
        self.weight = self.create_parameter([shape.vocab_size, shape.hidden_size], unset())

    def forward(
        self, use: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, labels: Tensor | None = None
    ) -> Tensor:
        """`use` takes the inputs and the table, which under sharding is whole only in this call.

        `labels` are given where it makes their log-probabilities.
        """
        return use(inputs, self.weight)


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool, ops: Ops) -> None:
        super().__init__(inputs, outputs, unset(), None if bias else False)
        self.ops = ops

    def forward(self, hidden: Tensor) -> Tensor:
        if not (packed := packed_of(self.weight)):
            return self.ops.linear(hidden, self.weight, self.bias)
        result = quantization.Product.apply(hidden, packed, self.ops)
        return result if self.bias is None else result + self.bias


class GroupedLinear(nn.Layer):
    """A linear layer for each expert, [experts, out, in]."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = self.create_parameter([experts, outputs, inputs], unset())

    def forward(self, tokens: int) -> Projection:
        return Projection((self.weight,), packed=packed_of(self.weight))


class RMSNorm(nn.Layer):
    def __init__(self, width: int, epsilon: float, ops: Ops) -> None:
        super().__init__()
        self.weight = self.create_parameter([width], unset())
        self._epsilon, self._ops = epsilon, ops

    def forward(self, hidden: Tensor) -> Tensor:
        return self._ops.rms_norm(hidden, self.weight, self._epsilon)


class SelfAttention(nn.Layer):
    def __init__(self, shape: ModelConfig, ops: Ops, number: int) -> None:
        super().__init__()
        self._shape, self._number = shape, number
        query_width = shape.num_attention_heads * shape.head_dim
        key_width = shape.num_key_value_heads * shape.head_dim
        self.q_proj = Linear(shape.hidden_size, query_width, shape.qkv_bias, ops)
        self.k_proj = Linear(shape.hidden_size, key_width, shape.qkv_bias, ops)
        self.v_proj = Linear(shape.hidden_size, key_width, shape.qkv_bias, ops)
        self.o_proj = Linear(query_width, shape.hidden_size, shape.output_bias, ops)
        if shape.normalises_heads:
            self.q_norm = RMSNorm(shape.head_dim, shape.rms_norm_eps, ops)
            self.k_norm = RMSNorm(shape.head_dim, shape.rms_norm_eps, ops)

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        length = hidden.shape[0]
        query, key, value = (
            projection(hidden).reshape([length, -1, self._shape.head_dim])
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self._shape.normalises_heads:
            query, key = self.q_norm(query), self.k_norm(key)
        key = times(key, self._shape.score_factor)  # The keys are the fewest numbers.
        attended = context.attend(self._number, *context.rotate(query, key), value)
        return self.o_proj(attended.reshape([length, -1]))


class MLP(nn.Layer):
    def __init__(self, shape: ModelConfig, ops: Ops, width: int) -> None:
        super().__init__()
        self._ops = ops
        self.gate_proj = Linear(shape.hidden_size, width, shape.mlp_bias, ops)
        self.up_proj = Linear(shape.hidden_size, width, shape.mlp_bias, ops)
        self.down_proj = Linear(width, shape.hidden_size, shape.mlp_bias, ops)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self._ops.swiglu(self.gate_proj(hidden), self.up_proj(hidden)))


class DecoderLayer(nn.Layer):
    def __init__(
        self,
        shape: ModelConfig,
        ops: Ops,
        number: int,
        others: Mapping[str, nn.Layer] | None = None,
    ) -> None:
        """`others` take the place of the MLP."""
        super().__init__()
        self.input_layernorm = RMSNorm(shape.hidden_size, shape.rms_norm_eps, ops)
        self.self_attn = SelfAttention(shape, ops, number)
        self.post_attention_layernorm = RMSNorm(shape.hidden_size, shape.rms_norm_eps, ops)
        self._factor = shape.residual_factor
        for name, layer in (others or {"mlp": MLP(shape, ops, shape.intermediate_size)}).items():
            self.add_sublayer(name, layer)

    def forward(self, hidden: Tensor, context: ForwardContext, wanted: Tensor | None) -> Tensor:
        if not context.recomputes:
            return self._compute(hidden, context, wanted)
        return gradient_checkpoint(self._compute, hidden, context, wanted)

    def _compute(self, hidden: Tensor, context: ForwardContext, wanted: Tensor | None) -> Tensor:
        hidden = hidden + times(self.self_attn(self.input_layernorm(hidden), context), self._factor)
        hidden, added = self._feed_forward(hidden, context, wanted)
        return hidden + times(added, self._factor)

    def _feed_forward(
        self, hidden: Tensor, context: ForwardContext, wanted: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The wanted positions, and what is added to them."""
        hidden = only(wanted, hidden)
        return hidden, self.mlp(self.post_attention_layernorm(hidden))


def only(wanted: Tensor | None, rows: Tensor) -> Tensor:
    return rows if wanted is None else paddle.gather(rows, wanted)


def times(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values * factor


def is_bf16(weight: Tensor) -> bool:
    """Whether it is held in bfloat16 on the CPU, where the others are float32."""
    return getattr(weight, "is_narrow", False)


def packed_of(weight: Tensor) -> quantization.QuantizedWeight | None:
    """The values of a quantised weight, which itself has a shape and no memory."""
    return getattr(weight, "packed", None)


def place(root: nn.Layer, path: str, layer: nn.Layer) -> None:
    """Give a layer its path, with empty layers on the way."""
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_sublayer(parent, nn.Layer())
        root = getattr(root, parent)
    root.add_sublayer(name, layer)


def unset() -> Any:
    return paddle.ParamAttr(initializer=nn.initializer.Constant(0))
