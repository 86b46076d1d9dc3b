"""Qwen3, dense and MoE."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.config import ModelConfig, MoEConfig
from erniekit.models.family import Family, MoEFamily


class Qwen3(Family):
    """Dense Qwen3."""

    class_name = "Qwen3ForCausalLM"
    defaults = {"head_dim": 128}

    def shape(self, given: Mapping[str, Any]) -> ModelConfig:
        bias, mlp_bias = (given.get(key, False) for key in ("attention_bias", "mlp_bias"))
        return ModelConfig.read(
            given, qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias, normalises_heads=True
        )


class Qwen3Moe(MoEFamily):
    """Qwen3's mixtures of experts."""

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

    def experts(self, given: Mapping[str, Any]) -> MoEConfig:
        step, dense = given["decoder_sparse_step"], given["mlp_only_layers"]
        numbers = range(given["num_hidden_layers"])
        return MoEConfig(
            # `transformers` saves it under another name than the published files have.
            count=given.get("num_local_experts", given["num_experts"]),
            chosen=given["num_experts_per_tok"],
            width=given["moe_intermediate_size"],
            layers=tuple(n for n in numbers if n not in dense and (n + 1) % step == 0),
            normalises=given["norm_topk_prob"],
        )
