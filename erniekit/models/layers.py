"""The small layers that a model's parts are made of. Loading gives them their values."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.models.config import ModelConfig
from erniekit.models.inputs import RouterStats
from erniekit.models.placement import (
    BY_EXPERT,
    BY_OUTPUT,
    BY_ROW,
    PARTIAL_GRADIENT,
    WHOLE,
    ParallelLayer,
    Placement,
    get_placement,
    placed,
)
from erniekit.models.rope import Rope
from erniekit.ops import quantization
from erniekit.ops.attention import Attend
from erniekit.ops.moe import Projection
from erniekit.ops.moe_dispatch import Dispatch
from erniekit.ops.parallel_head import own_tokens
from erniekit.ops.reference import Ops, Rotate


class ForwardContext(NamedTuple):
    """What all layers need to know about one batch."""

    rotations: Mapping[Rope, Rotate]
    #: Runs a token mixer: it takes the layer's number and the mixer's tensors.
    mix: Attend
    #: By MoE router. One that is recomputed reuses its routing, and does not wait for the host.
    dispatches: dict[int, Dispatch]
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


class Embedding(ParallelLayer):
    """A [vocabulary, hidden] table: the embeddings, the LM head, or both."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        shape = [config.vocab_size, config.hidden_size]
        self.weight = placed(self.create_parameter(shape, unset()), BY_ROW)

    def forward(
        self, op: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, labels: Tensor | None = None
    ) -> Tensor:
        """Call `op(inputs, table)`. Under ZeRO-3, the table is whole only within this call.

        `labels` are given where `op` computes their logprobs.
        """
        if op is functional.embedding:
            return self.lookup(inputs, self.weight)
        return op(inputs, self.weight)

    def lookup(self, ids: Tensor, table: Tensor) -> Tensor:
        """Return the tokens' rows, from the tensor-parallel rank that has each."""
        group = self.groups.tensor
        if group.size == 1:
            embedded = functional.embedding(ids, table)
            # The CPU computes in float32, also where it holds a table in bf16.
            return embedded.astype("float32") if table.place.is_cpu_place() else embedded
        rows, is_own = own_tokens(ids, table.shape[0], group)
        embedded = functional.embedding(rows, table)
        return group.reduce(embedded * is_own.unsqueeze(1).astype(embedded.dtype))


class Linear(nn.Linear, ParallelLayer):
    """A linear layer that computes through the back end. Its weight may be quantised.

    If the weight is divided by input, the result is this rank's term of a sum.
    """

    def __init__(
        self, inputs: int, outputs: int, bias: bool, ops: Ops, placement: Placement = WHOLE
    ) -> None:
        super().__init__(inputs, outputs, unset(), None if bias else False)
        self.ops = ops
        placed(self.weight, placement)
        if bias:
            placed(self.bias, self.placement_of_outputs(0))

    def placement_of_outputs(self, axis: int) -> Placement:
        """Return the placement of a tensor whose `axis` runs over this layer's outputs."""
        placement = get_placement(self.weight)
        if placement.axis is None:
            return placement
        return placement.along(axis) if placement.axis == 1 else PARTIAL_GRADIENT

    def forward(self, hidden: Tensor, product: Tensor | None = None) -> Tensor:
        """`product` is that of `hidden` and the weight, if it was made together with others."""
        bias = self._own_bias()
        if product is None and (packed := get_quantized(self.weight)):
            product = packed.linear(hidden, self.ops.matmul)
        if product is None:
            return self.ops.linear(hidden, self.weight, bias)
        return product if bias is None else product + bias

    def _own_bias(self) -> Tensor | None:
        if self.bias is not None and get_placement(self.weight).axis == 0:
            return scale(self.bias, 1 / self.groups.tensor.size)  # Every rank's term has a share.
        return self.bias


class WithProjections(ParallelLayer):
    """A layer that begins with several linear layers on one input, which it can join into one."""

    #: Their names.
    projection_names: tuple[str, ...] = ()

    def project(self, hidden: Tensor) -> list[Tensor]:
        """Return the result of each of those layers."""
        layers = [getattr(self, name) for name in self.projection_names]
        if "joined" not in self._sub_layers:
            return [layer(hidden) for layer in layers]
        products = self.joined(hidden).split([layer.weight.shape[1] for layer in layers], 1)
        # Gradient checkpointing would lose the strides of a view that is saved.
        return [layer(hidden, part.contiguous()) for layer, part in zip(layers, products)]

    def join_projections(self) -> None:
        """Hold the layers' weights as one, if they are still empty and are trained alike.

        The layers keep their biases and adapters. Their weights stay empty, and only say what
        the joined one is made of: see `members_of`.
        """
        layers = [getattr(self, name) for name in self.projection_names]
        weights, degrees = [layer.weight for layer in layers], self.groups.degrees
        kinds = {(w.stop_gradient, get_placement(w).parts(degrees)) for w in weights}
        if len(weights) < 2 or len(kinds) > 1 or any(w._is_initialized() for w in weights):
            return
        inputs, outputs = weights[0].shape[0], sum(weight.shape[1] for weight in weights)
        self.joined = Linear(inputs, outputs, False, layers[0].ops, BY_OUTPUT)
        self.joined.weight.members = weights
        self.joined.weight.stop_gradient = weights[0].stop_gradient
        for weight in weights:
            weight.stop_gradient = weight.is_member = True


def members_of(parameter: Tensor) -> list[Tensor]:
    """Return the parameters that files have for this one: itself, unless it joins several."""
    return getattr(parameter, "members", [parameter])


def is_member(parameter: Tensor) -> bool:
    """Whether a joined parameter holds this one's values."""
    return hasattr(parameter, "is_member")


class GroupedLinear(nn.Layer):
    """A linear layer for each expert, [experts, out, in]."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = placed(self.create_parameter([experts, outputs, inputs], unset()), BY_EXPERT)

    def forward(self, tokens: int) -> Projection:
        return Projection((self.weight,), packed=get_quantized(self.weight))


class RMSNorm(ParallelLayer):
    """RMSNorm along the last axis, through the back end."""

    def __init__(self, width: int, epsilon: float, ops: Ops, *, adds_one: bool = False) -> None:
        """With `adds_one`, it multiplies by 1 + its weight."""
        super().__init__()
        self.weight = self.create_parameter([width], unset())
        self._width, self._epsilon, self._ops, self._adds_one = width, epsilon, ops, adds_one

    def with_placement(self, placement: Placement) -> "RMSNorm":
        placed(self.weight, placement)
        return self

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.shape[-1] < self._width:
            return self._over_all_ranks(hidden)
        if not self._adds_one:
            return self._ops.rms_norm(hidden, self.weight, self._epsilon)
        with paddle.amp.auto_cast(False):  # In half precision, the sum would lose small weights.
            normed = self._ops.rms_norm(hidden, self.weight.astype("float32") + 1, self._epsilon)
        return normed if self.weight.dtype == paddle.float32 else normed.astype(self.weight.dtype)

    def _over_all_ranks(self, hidden: Tensor) -> Tensor:
        """Normalise an axis that the tensor-parallel ranks divide."""
        group = self.groups.tensor
        with paddle.amp.auto_cast(False):
            upcast = hidden.astype("float32")
            squares = group.copy(group.reduce(upcast.square().sum(-1, keepdim=True)))
            normed = upcast * paddle.rsqrt(squares * (1 / self._width) + self._epsilon)
            weight = self.weight.astype("float32") + float(self._adds_one)
            return (normed * weight).astype(self.weight.dtype)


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
    """Return the values of a weight that is quantised or prepacked, or None for any other."""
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
