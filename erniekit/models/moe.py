"""Mixture-of-experts (MoE) layers and their decoder. No token is dropped."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.errors import ConfigError
from erniekit.models import layers
from erniekit.models.config import MoEModelConfig
from erniekit.models.decoder import Decoder
from erniekit.models.inputs import RouterScores, RouterStats
from erniekit.models.layers import DecoderLayer, ForwardContext, select_rows, unset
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
        moe = config.experts
        dtype = "float32" if moe.has_float32_router else None
        self.weight = self.create_parameter([moe.num_experts, config.hidden_size], unset(), dtype)
        if moe.has_correction_bias:
            self.moe_statics = nn.Layer()
            bias = self.create_parameter([1, moe.num_experts], unset(), "float32")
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
        hidden, inner = config.hidden_size, moe.intermediate_size
        self.experts = nn.Layer()
        self.experts.gate_up_proj = layers.GroupedLinear(moe.num_experts, hidden, 2 * inner)
        self.experts.down_proj = layers.GroupedLinear(moe.num_experts, inner, hidden)
        if moe.shared_expert_intermediate_size:
            self.shared_experts = layers.MLP(config, ops, moe.shared_expert_intermediate_size)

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
        gate_up, down = (projection(hidden.shape[0]) for projection in self.experts.children())
        result = self._ops.experts(hidden, weights, dispatch, gate_up, down)
        if self._config.shared_expert_intermediate_size:
            return result + self.shared_experts(hidden)
        return result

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
        chosen = picks[0] if output_rows is None else picks[0][rows]
        return TokenDispatch(chosen, self._config.num_experts)

    def _routing_weights(self, probabilities: Tensor, dispatch: TokenDispatch) -> Tensor:
        weights = paddle.gather(probabilities.flatten(), dispatch.places)
        weights = weights.reshape([dispatch.length, -1])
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
        residual = select_rows(output_rows, hidden)
        return residual, getattr(self, self._block)(normed, context, output_rows)


class MoEModel(Decoder):
    """A decoder in which some layers have experts in the place of their MLP."""

    config: MoEModelConfig

    def __init__(self, config: MoEModelConfig, ops: Ops, names: MoENames) -> None:
        self.__dict__["_names"] = names  # `_build_layer` needs it within the base's `__init__`.
        super().__init__(config, ops)
        if config.experts.ignores_correction_bias:
            self.drop_corrections()

    def drop_corrections(self) -> None:
        self.zeroed |= {path for path, _ in self.named_parameters() if ".moe_statics." in path}

    def float32_parameters(self) -> list[str]:
        names = ["moe_statics"]
        if self.config.experts.has_float32_router:
            names.append(self._names.router)
        return [path for path, _ in self.named_parameters() if path.split(".")[-2] in names]

    def lora_targets(self, names: Sequence[str] = ()) -> list[str]:
        """Also refuse half of the experts' fused gate and up projection, which has one adapter."""
        targets = super().lora_targets(names)
        fused = [path for path in targets if names and path.endswith(_FUSED)]
        for path in fused:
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

    def _matching_paths(self, name: str, paths: list[str]) -> list[str]:
        return [
            path for path in paths if any(matches_module(name, alias) for alias in _aliases(path))
        ]

    def _build_layer(self, number: int) -> DecoderLayer:
        if number not in self.config.experts.layer_indices:
            return super()._build_layer(number)
        return MoEDecoderLayer(self.config, self.ops, number, self._names)


def _aliases(path: str) -> list[str]:
    """Return a path, and its forms with gate_proj and up_proj in place of gate_up_proj."""
    return [path, *(path.replace(_FUSED, half) for half in _HALVES)]
