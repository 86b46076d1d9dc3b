"""Qwen3, dense and MoE."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from erniekit.models.attention import AttentionConfig
from erniekit.models.config import FeedForwardConfig
from erniekit.models.families.llama import Llama
from erniekit.models.family import implementing
from erniekit.models.moe import MoEConfig


class Qwen3(Llama):
    """Dense Qwen3: Llama with QK normalisation."""

    class_name = "Qwen3ForCausalLM"
    defaults: Mapping[str, Any] = {"head_dim": 128}
    implemented = implementing()  # Its `sliding_window` counts only with `use_sliding_window`.

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        return dataclasses.replace(super().read_mixer(hf_config, number), qk_norm=True)


class Qwen3Moe(Qwen3):
    """Qwen3-MoE."""

    class_name = "Qwen3MoeForCausalLM"
    defaults = {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "decoder_sparse_step": 1,
        "mlp_only_layers": (),
        "norm_topk_prob": False,
    }
    implemented = implementing("num_experts")

    def read_feed_forward(self, hf_config: Mapping[str, Any], number: int) -> FeedForwardConfig:
        if (
            number in hf_config["mlp_only_layers"]
            or (number + 1) % hf_config["decoder_sparse_step"]
        ):
            return super().read_feed_forward(hf_config, number)
        return MoEConfig(
            # `transformers` saves it under another name than the published files have.
            num_experts=hf_config.get("num_local_experts", hf_config["num_experts"]),
            top_k=hf_config["num_experts_per_tok"],
            intermediate_size=hf_config["moe_intermediate_size"],
            norm_topk_prob=hf_config["norm_topk_prob"],
        )
