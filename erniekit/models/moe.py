"""Mixture-of-experts (MoE) layers and their decoder. No token is dropped."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.errors import ConfigError
from erniekit.models.config import MoEModelConfig
from erniekit.models.decoder import Decoder
from erniekit.models.layers import (
    MLP,
    DecoderLayer,
    ForwardContext,
    GroupedLinear,
    only,
    place,
    unset,
)
from erniekit.models.model import is_meant
from erniekit.models.routing import RouterScores, RouterStats
from erniekit.ops.reference import Ops
from erniekit.ops.token_dispatch import TokenDispatch

# WAS-MODULE-DOC The expert layer: a router gives each token to a few experts, and none is dropped.


class MoENames(NamedTuple):
    """Of a family's layers in `transformers`."""

    block: str = "mlp"
    router: str = "gate"


class Router(nn.Layer):
    def __init__(self, shape: MoEModelConfig) -> None:
        super().__init__()
        dtype = "float32" if shape.experts.has_exact_router else None
        self.weight = self.create_parameter(
            [shape.experts.count, shape.hidden_size], unset(), dtype
        )
        if shape.experts.has_correction:
            self.moe_statics = nn.Layer()
            bias = self.create_parameter([1, shape.experts.count], unset(), "float32")
            self.moe_statics.e_score_correction_bias, bias.stop_gradient = bias, True

    def forward(self, hidden: Tensor) -> RouterScores:
        weight = self.weight.astype("float32")
        logits = paddle.matmul(hidden.astype("float32"), weight, transpose_y=True)
        return RouterScores(weight, logits, functional.softmax(logits))


class MoELayer(nn.Layer):
    def __init__(self, shape: MoEModelConfig, ops: Ops, number: int, router: str) -> None:
        super().__init__()
        self._own = own = shape.experts
        self._ops, self._router, self._number = ops, router, own.layers.index(number)
        self.add_sublayer(router, Router(shape))
        place(
            self, "experts.gate_up_proj", GroupedLinear(own.count, shape.hidden_size, 2 * own.width)
        )
        place(self, "experts.down_proj", GroupedLinear(own.count, own.width, shape.hidden_size))
        if own.shared_width:
            self.shared_experts = MLP(shape, ops, own.shared_width)

    def forward(self, hidden: Tensor, context: ForwardContext, wanted: Tensor | None) -> Tensor:
        """The router sees every position, and the experts only the wanted."""
        watch, known = context.routing.watch, context.routing.routes
        with paddle.amp.auto_cast(False):
            scores = getattr(self, self._router)(hidden)
            if self._number not in known:
                known[self._number] = self._choose(scores.probabilities, watch, wanted)
            routes = known[self._number]
            probabilities = watch.measure(self._number, scores) if watch else scores.probabilities
            shares = self._shares(only(wanted, probabilities), routes)
        hidden = only(wanted, hidden)
        first, last = (stack(hidden.shape[0]) for stack in self.experts.children())
        result = self._ops.experts(hidden, shares, routes, first, last)
        return result + self.shared_experts(hidden) if self._own.shared_width else result

    @paddle.no_grad()
    def _choose(
        self, probabilities: Tensor, watch: RouterStats | None, wanted: Tensor | None
    ) -> TokenDispatch:
        """The layer's one wait for the device."""
        rankings = [probabilities]
        if self._own.has_correction:
            corrected = (
                probabilities + getattr(self, self._router).moe_statics.e_score_correction_bias
            )
            rankings = [corrected, probabilities] if watch else [corrected]
        vectors = [ranking.topk(self._own.chosen)[1].flatten() for ranking in rankings]
        on_host = paddle.concat(vectors if wanted is None else [*vectors, wanted]).numpy()
        picks, rows = np.split(on_host, [len(vectors) * vectors[0].shape[0]])
        picks = picks.reshape(len(vectors), -1, self._own.chosen)
        if watch:
            watch.count(self._number, picks[0], picks[-1])
        return TokenDispatch(picks[0] if wanted is None else picks[0][rows], self._own.count)

    def _shares(self, probabilities: Tensor, routes: TokenDispatch) -> Tensor:
        shares = paddle.gather(probabilities.flatten(), routes.places).reshape([routes.length, -1])
        if not self._own.normalises:
            return shares
        return shares / shares.sum(1, keepdim=True).clip(min=self._own.least_sum)


class MoEDecoderLayer(DecoderLayer):
    def __init__(self, shape: MoEModelConfig, ops: Ops, number: int, names: MoENames) -> None:
        super().__init__(
            shape, ops, number, {names.block: MoELayer(shape, ops, number, names.router)}
        )
        self._block = names.block

    def _feed_forward(
        self, hidden: Tensor, context: ForwardContext, wanted: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        normed = self.post_attention_layernorm(hidden)
        return only(wanted, hidden), getattr(self, self._block)(normed, context, wanted)


_FUSED, _HALVES = "gate_up_proj", ("gate_proj", "up_proj")


class MoEModel(Decoder):
    """A decoder in which some layers have experts in the place of their MLP."""

    shape: MoEModelConfig
    is_replayable = False  # Experts are chosen anew for each token.

    def __init__(self, shape: MoEModelConfig, ops: Ops, names: MoENames) -> None:
        self.__dict__["_names"] = names
        super().__init__(shape, ops)
        if shape.experts.ignores_correction:
            self.drop_corrections()

    def drop_corrections(self) -> None:
        self.zeroed |= {path for path, _ in self.named_parameters() if ".moe_statics." in path}

    def exact_parameters(self) -> list[str]:
        layers = ("moe_statics", *[self._names.router] * self.shape.experts.has_exact_router)
        return [path for path, _ in self.named_parameters() if path.split(".")[-2] in layers]

    def lora_targets(self, names: Sequence[str] = ()) -> list[str]:
        """The experts' gate and up projections are one layer, so they are adapted together."""
        targets = super().lora_targets(names)
        for path in (path for path in targets if names and path.endswith(_FUSED)):
            whole, *halves = (
                any(is_meant(name, own) for name in names) for own in _spellings(path)
            )
            if not (whole or all(halves)):
                raise ConfigError(
                    f"lora_target_modules: The experts' {' and '.join(_HALVES)} share one "
                    f"adapter, and only {_HALVES[halves[1]]} is named. Name both, or neither."
                )
        return targets

    def parameters_in(self, names: Sequence[str], key: str) -> set[str]:
        found = super().parameters_in(names, key)
        for experts in {path.partition(".experts.")[0] for path in found if ".experts." in path}:
            if sum(path.startswith(f"{experts}.experts.") for path in found) == 1:
                raise ConfigError(
                    f"{key}: A layer's experts are one module. Name `experts`, or a path that "
                    "leaves them out."
                )
        return found

    def _meant(self, name: str, paths: list[str]) -> list[str]:
        return [path for path in paths if any(is_meant(name, own) for own in _spellings(path))]

    def _layer(self, number: int) -> DecoderLayer:
        if number not in self.shape.experts.layers:
            return super()._layer(number)
        return MoEDecoderLayer(self.shape, self.ops, number, self._names)


def _spellings(path: str) -> list[str]:
    return [path, *(path.replace(_FUSED, half) for half in _HALVES)]
