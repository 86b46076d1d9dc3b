"""Granite 3: Llama with four multipliers, dense or MoE."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from erniekit.models.attention import AttentionConfig
from erniekit.models.config import FeedForwardConfig, ModelConfig
from erniekit.models.families.llama import Llama
from erniekit.models.moe import MoEConfig
from erniekit.models.tensor_refs import TensorRef, WeightRef

#: A layer's name in the files -> its name in our MoE layer.
_RENAMED = {
    "input_linear": "experts.gate_up_proj",
    "output_linear": "experts.down_proj",
    "router.layer": "router",
}


class Granite(Llama):
    """Dense Granite 3."""

    class_name = "GraniteForCausalLM"
    training_only = ("attention_dropout",)  # Published models have it.

    def read_config(self, hf_config: Mapping[str, Any]) -> ModelConfig:
        return ModelConfig.from_hf(
            hf_config,
            self.read_layers(hf_config),
            embedding_multiplier=hf_config.get("embedding_multiplier", 1.0),
            residual_multiplier=hf_config.get("residual_multiplier", 1.0),
            logit_multiplier=1 / hf_config.get("logits_scaling", 1.0),
        )

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        attention = super().read_mixer(hf_config, number)
        # `attention_multiplier` replaces 1/sqrt(head_dim).
        multiplier = hf_config.get("attention_multiplier", 1.0) * math.sqrt(attention.head_dim)
        return dataclasses.replace(attention, score_multiplier=multiplier)


class GraniteMoe(Granite):
    """Granite 3 with experts in every layer, which its files hold already stacked."""

    class_name = "GraniteMoeForCausalLM"
    defaults = {"num_local_experts": 8, "num_experts_per_tok": 2}

    def read_feed_forward(self, hf_config: Mapping[str, Any], number: int) -> FeedForwardConfig:
        return MoEConfig(
            num_experts=hf_config["num_local_experts"],
            top_k=hf_config["num_experts_per_tok"],
            intermediate_size=hf_config["intermediate_size"],
            block_name="block_sparse_moe",
            router_name="router",
        )

    def map_weights(self, config: ModelConfig, tensors: list[TensorRef]) -> Mapping[str, WeightRef]:
        refs = super().map_weights(config, tensors)
        return {_parameter_path(name): ref for name, ref in refs.items()}


def _parameter_path(name: str) -> str:
    for stored, ours in _RENAMED.items():
        name = name.replace(f".{stored}.", f".{ours}.")
    return name
