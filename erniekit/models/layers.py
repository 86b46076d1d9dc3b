"""The small layers that a model's parts are made of. Loading gives them their values."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from erniekit.models.config import ModelConfig
from erniekit.models.inputs import RouterStats
from erniekit.models.rope import Rope
from erniekit.ops import quantization
from erniekit.ops.attention import Attend
from erniekit.ops.moe import Projection, TokenDispatch
from erniekit.ops.reference import Ops, Rotate


class ForwardContext(NamedTuple):
    """What all layers need to know about one batch."""

    rotations: Mapping[Rope, Rotate]
    #: Runs a token mixer: it takes the layer's number and the mixer's tensors.
    mix: Attend
    #: By MoE router. One that is recomputed reuses its routing, and does not wait for the host.
    dispatches: dict[int, TokenDispatch]
    router_stats: RouterStats | None = None
    #: Gradient checkpointing: a layer saves only its input, and runs again in the backward pass.
    gradient_checkpointing: bool = False
    #: What a family's own model class passes to its own parts, by name.
    extras: Mapping[str, Any] = {}

    def rotate(self, rope: Rope | None, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Apply RoPE to [positions, heads, dim]. Partial RoPE turns only the first channels."""
        if rope is None:
            return query, key
        if rope.dim == query.shape[2]:
            return self.rotations[rope](query, key)
        widths = [rope.dim, query.shape[2] - rope.dim]
        (query, rest_of_query), (key, rest_of_key) = query.split(widths, 2), key.split(widths, 2)
        query, key = self.rotations[rope](query, key)
        return paddle.concat([query, rest_of_query], 2), paddle.concat([key, rest_of_key], 2)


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

    def __init__(self, width: int, epsilon: float, ops: Ops, *, adds_one: bool = False) -> None:
        """With `adds_one`, it multiplies by 1 + its weight."""
        super().__init__()
        self.weight = self.create_parameter([width], unset())
        self._epsilon, self._ops, self._adds_one = epsilon, ops, adds_one

    def forward(self, hidden: Tensor) -> Tensor:
        if not self._adds_one:
            return self._ops.rms_norm(hidden, self.weight, self._epsilon)
        with paddle.amp.auto_cast(False):  # In half precision, the sum would lose small weights.
            normed = self._ops.rms_norm(hidden, self.weight.astype("float32") + 1, self._epsilon)
        return normed if self.weight.dtype == paddle.float32 else normed.astype(self.weight.dtype)


def build_norm(config: ModelConfig, ops: Ops, width: int | None = None) -> RMSNorm:
    """Build a norm of the model's own kind, by default over the hidden state."""
    width = width or config.hidden_size
    return RMSNorm(width, config.rms_norm_eps, ops, adds_one=config.norms_add_one)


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
