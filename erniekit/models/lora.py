"""LoRA: a low-rank update beside a frozen linear layer."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.config import ModelArguments
from erniekit.models.layers import GroupedLinear, Linear, get_quantized
from erniekit.models.model import Model
from erniekit.models.placement import PARTIAL_GRADIENT, get_placement, placed
from erniekit.ops.fused import dtype_name
from erniekit.ops.moe import Projection
from erniekit.ops.reference import LoRAWeights


@dataclass(frozen=True, kw_only=True)
class LoRA:
    """The settings of a LoRA adapter."""

    rank: int
    alpha: float
    rank_stabilised: bool = False
    dropout: float = 0.0
    #: LoRA+: the factor on the B matrices' learning rate.
    plus_scale: float = 1.0
    #: As `lora_target_modules` has them.
    targets: tuple[str, ...] = ()

    @classmethod
    def from_args(cls, args: ModelArguments) -> "LoRA | None":
        """Read the settings, or return None for full fine-tuning."""
        if args.fine_tuning != "LoRA":
            return None
        assert args.lora_rank, "The defaults are chosen first."
        default_alpha = 4 if args.rslora else 2 * args.lora_rank
        return cls(
            rank=args.lora_rank,
            alpha=default_alpha if args.lora_alpha == -1 else args.lora_alpha,
            rank_stabilised=args.rslora,
            dropout=args.lora_dropout,
            plus_scale=args.lora_plus_scale,
            targets=args.lora_target_modules,
        )

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilised else self.rank)


class LoRALinear(Linear):
    """A linear layer with `lora_A`, [in, rank], and `lora_B`, [rank, out]: checkpoints' names."""

    def __init__(self, base: Linear, lora: LoRA) -> None:
        nn.Layer.__init__(self)  # Linear's own would make a second weight.
        self.weight, self.bias, self.ops = base.weight, base.bias, base.ops
        self.name = None
        self.lora, self.is_on = lora, True
        inputs, outputs = base.weight.shape
        dtype = dtype_name(base.weight)
        # A seed's first values are those of PaddleNLP's LoRA, which draws a whole weight first.
        paddle.uniform([inputs, outputs], dtype)
        initializer = nn.initializer.KaimingUniform(
            negative_slope=math.sqrt(5), nonlinearity="leaky_relu"
        )
        self.lora_A = self.create_parameter([inputs, lora.rank], initializer, dtype)
        self.lora_B = self.create_parameter([lora.rank, outputs], _zeros(lora), dtype)
        of_weight = get_placement(self.weight)
        placed(self.lora_A, PARTIAL_GRADIENT if of_weight.axis == 1 else of_weight)
        placed(self.lora_B, self.placement_of_outputs(1))

    def forward(self, hidden: Tensor, product: Tensor | None = None) -> Tensor:
        if not self.is_on:
            return super().forward(hidden, product)
        lora = LoRAWeights(self.lora_A, self.lora_B, self.lora.scale)
        has_dropout = self.training and self.lora.dropout
        if product is None and not (has_dropout or get_quantized(self.weight)):
            return self.ops.linear_with_lora(hidden, self.weight, self._own_bias(), lora)
        result = super().forward(hidden, product)
        if has_dropout:
            hidden = functional.dropout(hidden, self.lora.dropout)
        return result + self.ops.lora_update(hidden, lora)

    def update(self) -> Tensor:
        """Return the adapter's change of the weight, before scaling."""
        return self.lora_A @ self.lora_B


class LoRAGroupedLinear(GroupedLinear):
    """The experts' linear layer. Each has a `lora_A`, [rank, in], and a `lora_B`, [out, rank]."""

    def __init__(self, base: GroupedLinear, lora: LoRA) -> None:
        nn.Layer.__init__(self)
        self.weight, self.lora, self.is_on = base.weight, lora, True
        experts, outputs, inputs = base.weight.shape
        dtype = dtype_name(base.weight)
        initializer = nn.initializer.Uniform(-(inputs**-0.5), inputs**-0.5)  # As a linear layer's.
        self.lora_A = self.create_parameter([experts, lora.rank, inputs], initializer, dtype)
        self.lora_B = self.create_parameter([experts, outputs, lora.rank], _zeros(lora), dtype)
        for matrix in (self.lora_A, self.lora_B):
            placed(matrix, get_placement(self.weight))

    def forward(self, tokens: int) -> Projection:
        if not self.is_on:
            return super().forward(tokens)
        dropout_mask = None
        if self.training and self.lora.dropout:
            ones = paddle.ones([tokens, self.lora_A.shape[2]], self.lora_A.dtype)
            dropout_mask = functional.dropout(ones, self.lora.dropout)
        stacks = self.weight, self.lora_A, self.lora_B
        return Projection(stacks, self.lora.scale, dropout_mask, get_quantized(self.weight))

    def update(self) -> Tensor:
        return self.lora_B @ self.lora_A


Adapter = LoRALinear | LoRAGroupedLinear


@paddle.no_grad()
def merge(layer: Adapter) -> None:
    """Fold the update into the weight for good. Half precision would round most of it away."""
    assert not get_quantized(layer.weight)
    assert not (layer.weight.dtype == paddle.bfloat16 and layer.weight.place.is_cpu_place())
    layer.weight.set_value(layer.weight + layer.update() * layer.lora.scale)
    del layer.lora_A, layer.lora_B
    layer.is_on = False


def _zeros(lora: LoRA) -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Constant(0), learning_rate=lora.plus_scale)


def add_adapters(model: Model, by_path: Mapping[str, LoRA]) -> None:
    """Put a trainable adapter on each of these linear layers."""
    layers = dict(model.named_sublayers(include_self=True))
    for path, lora in by_path.items():
        parent, _, name = path.rpartition(".")
        kind = LoRAGroupedLinear if isinstance(layers[path], GroupedLinear) else LoRALinear
        setattr(layers[parent], name, kind(layers[path], lora))


def get_adapters(model: Model) -> dict[str, Adapter]:
    """Return the adapters that are not merged, by their layer's path."""
    layers = model.named_sublayers()
    return {path: layer for path, layer in layers if isinstance(layer, Adapter) and layer.is_on}


@contextlib.contextmanager
def adapters_disabled(model: Model) -> Iterator[None]:
    """Have the model compute without its adapters."""
    adapters = get_adapters(model).values()
    for adapter in adapters:
        adapter.is_on = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.is_on = True
