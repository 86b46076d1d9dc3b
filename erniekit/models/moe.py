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
from erniekit.models.inputs import RouterScores, RouterStats
from erniekit.models.layers import (
    MLP,
    DecoderLayer,
    ForwardContext,
    GroupedLinear,
    place,
    select_rows,
    unset,
)
from erniekit.models.model import matches_module
from erniekit.ops.moe import TokenDispatch
from erniekit.ops.reference import Ops

_FUSED, _HALVES = "gate_up_proj", ("gate_proj", "up_proj")


class MoENames(NamedTuple):
    """What `transformers` calls a family's MoE block and its router."""

    block: str = "mlp"
    router: str = "gate"


class Router(nn.Layer):
    """The linear layer and softmax that score the experts for each token, in float32."""

    def __init__(self, config: MoEModelConfig) -> None:
        super().__init__()
        dtype = "float32" if config.experts.has_float32_router else None
        self.weight = self.create_parameter(
            [config.experts.num_experts, config.hidden_size], unset(), dtype
        )
        if config.experts.has_correction_bias:
            self.moe_statics = nn.Layer()
            bias = self.create_parameter([1, config.experts.num_experts], unset(), "float32")
            bias.stop_gradient = True
            self.moe_statics.e_score_correction_bias = bias

    def forward(self, hidden: Tensor) -> RouterScores:
        weight = self.weight.astype("float32")
        logits = paddle.matmul(hidden.astype("float32"), weight, transpose_y=True)
        return RouterScores(weight, logits, functional.softmax(logits))


class MoELayer(nn.Layer):
    """A router that gives each token to its top-k experts, and perhaps shared experts."""

    def __init__(self, config: MoEModelConfig, ops: Ops, number: int, router: str) -> None:
        super().__init__()
        self._config = moe = config.experts
        self._ops, self._router, self._number = ops, router, moe.layer_indices.index(number)
        self.add_sublayer(router, Router(config))
        gate_up = GroupedLinear(moe.num_experts, config.hidden_size, 2 * moe.intermediate_size)
        place(self, "experts.gate_up_proj", gate_up)
        place(
            self,
            "experts.down_proj",
            GroupedLinear(moe.num_experts, moe.intermediate_size, config.hidden_size),
        )
        if moe.shared_expert_intermediate_size:
            self.shared_experts = MLP(config, ops, moe.shared_expert_intermediate_size)

    def forward(
        self, hidden: Tensor, context: ForwardContext, output_rows: Tensor | None
    ) -> Tensor:
        """Route every position, and run the experts on `output_rows` only."""
        stats, dispatches = context.router_stats, context.dispatches
        with paddle.amp.auto_cast(False):
            scores = getattr(self, self._router)(hidden)
            if self._number not in dispatches:
                dispatches[self._number] = self._choose(scores.probabilities, stats, output_rows)
            dispatch = dispatches[self._number]
            probabilities = stats.measure(self._number, scores) if stats else scores.probabilities
            weights = self._routing_weights(select_rows(output_rows, probabilities), dispatch)
        hidden = select_rows(output_rows, hidden)
        first, last = (stack(hidden.shape[0]) for stack in self.experts.children())
        result = self._ops.experts(hidden, weights, dispatch, first, last)
        return (
            result + self.shared_experts(hidden)
            if self._config.shared_expert_intermediate_size
            else result
        )

    @paddle.no_grad()
    def _choose(
        self, probabilities: Tensor, stats: RouterStats | None, output_rows: Tensor | None
    ) -> TokenDispatch:
        """Pick each token's experts. This is the layer's only wait for the device."""
        rankings = [probabilities]
        if self._config.has_correction_bias:
            bias = getattr(self, self._router).moe_statics.e_score_correction_bias
            corrected = probabilities + bias
            rankings = [corrected, probabilities] if stats else [corrected]
        vectors = [ranking.topk(self._config.top_k)[1].flatten() for ranking in rankings]
        on_host = paddle.concat(vectors if output_rows is None else [*vectors, output_rows]).numpy()
        picks, rows = np.split(on_host, [len(vectors) * vectors[0].shape[0]])
        picks = picks.reshape(len(vectors), -1, self._config.top_k)
        if stats:
            stats.count(self._number, picks[0], picks[-1])
        return TokenDispatch(
            picks[0] if output_rows is None else picks[0][rows], self._config.num_experts
        )

    def _routing_weights(self, probabilities: Tensor, dispatch: TokenDispatch) -> Tensor:
        weights = paddle.gather(probabilities.flatten(), dispatch.places).reshape(
            [dispatch.length, -1]
        )
        if not self._config.norm_topk_prob:
            return weights
        return weights / weights.sum(1, keepdim=True).clip(min=self._config.norm_min)


class MoEDecoderLayer(DecoderLayer):
    """A decoder layer whose feed-forward block is an `MoELayer`."""

    def __init__(self, config: MoEModelConfig, ops: Ops, number: int, names: MoENames) -> None:
        block = MoELayer(config, ops, number, names.router)
        super().__init__(config, ops, number, {names.block: block})
        self._block = names.block

    def _feed_forward(
        self, hidden: Tensor, context: ForwardContext, output_rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        normed = self.post_attention_layernorm(hidden)
        return select_rows(output_rows, hidden), getattr(self, self._block)(
            normed, context, output_rows
        )


class MoEModel(Decoder):
    """A decoder in which some layers have experts in the place of their MLP."""

    config: MoEModelConfig

    def __init__(self, config: MoEModelConfig, ops: Ops, names: MoENames) -> None:
        self.__dict__["_names"] = names
        super().__init__(config, ops)
        if config.experts.ignores_correction_bias:
            self.drop_corrections()

    def drop_corrections(self) -> None:
        self.zeroed |= {path for path, _ in self.named_parameters() if ".moe_statics." in path}

    def float32_parameters(self) -> list[str]:
        layers = ["moe_statics"]
        if self.config.experts.has_float32_router:
            layers.append(self._names.router)
        return [path for path, _ in self.named_parameters() if path.split(".")[-2] in layers]

    def lora_targets(self, names: Sequence[str] = ()) -> list[str]:
        """Also refuse half of the experts' fused gate and up projection, which has one adapter."""
        targets = super().lora_targets(names)
        for path in (path for path in targets if names and path.endswith(_FUSED)):
            whole, *halves = (
                any(matches_module(name, alias) for name in names) for alias in _aliases(path)
            )
            if not (whole or all(halves)):
                named = "gate_proj" if halves[0] else "up_proj"
                raise ConfigError(
                    f"lora_target_modules: The experts' {' and '.join(_HALVES)} share one "
                    f"adapter, and only {named} is named. Name both, or neither."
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
        return [
            path for path in paths if any(matches_module(name, alias) for alias in _aliases(path))
        ]

    def _layer(self, number: int) -> DecoderLayer:
        if number not in self.config.experts.layer_indices:
            return super()._layer(number)
        return MoEDecoderLayer(self.config, self.ops, number, self._names)


def _aliases(path: str) -> list[str]:
    """Return a path, and its forms with gate_proj and up_proj in place of gate_up_proj."""
    return [path, *(path.replace(_FUSED, half) for half in _HALVES)]
