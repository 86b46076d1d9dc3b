"""Qwen3, dense and MoE."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from erniekit.models.config import ModelConfig, MoEConfig
from erniekit.models.families.llama import Llama
from erniekit.models.family import Family, MoEFamily


class Qwen3(Family):
    """Dense Qwen3: Llama with QK normalisation."""

    class_name = "Qwen3ForCausalLM"
    defaults = {"head_dim": 128}

    def read_config(self, hf_config: Mapping[str, Any]) -> ModelConfig:
        return dataclasses.replace(Llama().read_config(hf_config), qk_norm=True)


class Qwen3Moe(MoEFamily):
    """Qwen3-MoE."""

    class_name = "Qwen3MoeForCausalLM"
    dense = Qwen3()
    defaults = {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "decoder_sparse_step": 1,
        "mlp_only_layers": (),
        "norm_topk_prob": False,
    }

    def read_moe_config(self, hf_config: Mapping[str, Any]) -> MoEConfig:
        step, dense = hf_config["decoder_sparse_step"], hf_config["mlp_only_layers"]
        indices = range(hf_config["num_hidden_layers"])
        return MoEConfig(
            # `transformers` saves it under another name than the published files have.
            num_experts=hf_config.get("num_local_experts", hf_config["num_experts"]),
            top_k=hf_config["num_experts_per_tok"],
            intermediate_size=hf_config["moe_intermediate_size"],
            layer_indices=tuple(n for n in indices if n not in dense and (n + 1) % step == 0),
            norm_topk_prob=hf_config["norm_topk_prob"],
        )
