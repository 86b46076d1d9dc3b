"""Qwen3's mixtures of experts."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.families.qwen3 import Qwen3
from erniekit.models.mixture.family import MixtureFamily
from erniekit.models.mixture.shape import ExpertShape


class Qwen3Moe(MixtureFamily):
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

    def experts(self, given: Mapping[str, Any]) -> ExpertShape:
        step, dense = given["decoder_sparse_step"], given["mlp_only_layers"]
        numbers = range(given["num_hidden_layers"])
        return ExpertShape(
            # `transformers` saves it under another name than the published files have.
            count=given.get("num_local_experts", given["num_experts"]),
            chosen=given["num_experts_per_tok"],
            width=given["moe_intermediate_size"],
            layers=tuple(n for n in numbers if n not in dense and (n + 1) % step == 0),
            normalises=given["norm_topk_prob"],
        )
