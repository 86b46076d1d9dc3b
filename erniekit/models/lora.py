"""LoRA: a low-rank update beside a frozen linear layer."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.config import ModelArguments
from erniekit.models.layers import Linear
from erniekit.models.model import Model
from erniekit.ops.kernels import dtype_of


@dataclass(frozen=True, kw_only=True)
class LoRA:
    rank: int
    alpha: float
    rank_stabilised: bool = False
    dropout: float = 0.0
    #: LoRA+: the factor on the B matrices' learning rate.
    plus_scale: float = 1.0
    #: As `lora_target_modules` has them.
    targets: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: ModelArguments) -> "LoRA | None":
        if settings.fine_tuning != "LoRA":
            return None
        default_alpha = 4 if settings.rslora else 2 * settings.lora_rank
        return cls(
            rank=settings.lora_rank,
            alpha=default_alpha if settings.lora_alpha == -1 else settings.lora_alpha,
            rank_stabilised=settings.rslora,
            dropout=settings.lora_dropout,
            plus_scale=settings.lora_plus_scale,
            targets=settings.lora_target_modules,
        )

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilised else self.rank)


class LoRALinear(Linear):
    """Checkpoints know the matrices as `lora_A`, [in, rank], and `lora_B`, [rank, out]."""

    def __init__(self, base: nn.Linear, lora: LoRA) -> None:
        nn.Layer.__init__(self)  # Linear's own would make a second weight.
        self.weight, self.bias, self.name = base.weight, base.bias, None
        self.lora, self.is_on = lora, True
        (inputs, outputs), dtype = base.weight.shape, dtype_of(base.weight)
        # A seed's first values are those of PaddleNLP's LoRA, which draws a whole weight first.
        paddle.uniform([inputs, outputs], dtype)
        first = nn.initializer.KaimingUniform(
            negative_slope=math.sqrt(5), nonlinearity="leaky_relu"
        )
        zeros = paddle.ParamAttr(
            initializer=nn.initializer.Constant(0), learning_rate=lora.plus_scale
        )
        self.lora_A = self.create_parameter([inputs, lora.rank], first, dtype)
        self.lora_B = self.create_parameter([lora.rank, outputs], zeros, dtype)

    def forward(self, hidden: Tensor) -> Tensor:
        result = super().forward(hidden)
        if not self.is_on:
            return result
        if self.training and self.lora.dropout:
            hidden = functional.dropout(hidden, self.lora.dropout)
        # The scale goes on the narrow side.
        return result + (hidden @ self.lora_A * self.lora.scale) @ self.lora_B

    def merge(self) -> None:
        """Fold the update into the weight for good. Half precision would round most of it away."""
        with paddle.no_grad():
            self.weight.set_value(self.weight + self.lora_A @ self.lora_B * self.lora.scale)
        del self.lora_A, self.lora_B
        self.is_on = False


def add_adapters(model: Model, lora: LoRA, paths: Iterable[str]) -> None:
    """Freeze the model, and put a trainable adapter on each of these linear layers."""
    for parameter in model.parameters():
        parameter.stop_gradient = True
    layers = dict(model.named_sublayers(include_self=True))
    for path in paths:
        parent, _, name = path.rpartition(".")
        setattr(layers[parent], name, LoRALinear(layers[path], lora))
    model.eval()


def adapters_of(model: Model) -> dict[str, LoRALinear]:
    layers = model.named_sublayers()
    return {path: layer for path, layer in layers if isinstance(layer, LoRALinear) and layer.is_on}


@contextlib.contextmanager
def switched_off(model: Model) -> Iterator[None]:
    """For a while, the model is its base."""
    adapters = adapters_of(model).values()
    for adapter in adapters:
        adapter.is_on = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.is_on = True
