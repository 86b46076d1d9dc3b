"""Granite 3: Llama with four factors, dense or with experts in every layer."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from erniekit.models.config import ModelConfig, MoEConfig
from erniekit.models.families.llama import Llama
from erniekit.models.family import MoEFamily
from erniekit.models.moe import MoENames
from erniekit.models.tensor_refs import Source, TensorRef

_RENAMED = {
    "input_linear": "experts.gate_up_proj",
    "output_linear": "experts.down_proj",
    "router.layer": "router",
}


class Granite(Llama):
    class_name = "GraniteForCausalLM"
    training_only = ("attention_dropout",)  # Published models have it.

    def shape(self, given: Mapping[str, Any]) -> ModelConfig:
        plain = super().shape(given)
        return dataclasses.replace(
            plain,
            embedding_factor=given.get("embedding_multiplier", 1.0),
            # It stands in the place of 1/sqrt(head_dim).
            score_factor=given.get("attention_multiplier", 1.0) * math.sqrt(plain.head_dim),
            residual_factor=given.get("residual_multiplier", 1.0),
            logit_factor=1 / given.get("logits_scaling", 1.0),
        )


class GraniteMoe(MoEFamily):
    class_name = "GraniteMoeForCausalLM"
    dense = Granite()
    training_only = Granite.training_only
    names = MoENames("block_sparse_moe", "router")
    defaults = {"num_local_experts": 8, "num_experts_per_tok": 2}

    def experts(self, given: Mapping[str, Any]) -> MoEConfig:
        return MoEConfig(
            count=given["num_local_experts"],
            chosen=given["num_experts_per_tok"],
            width=given["intermediate_size"],
            layers=tuple(range(given["num_hidden_layers"])),
        )

    def parameters(self, shape: ModelConfig, tensors: list[TensorRef]) -> Mapping[str, Source]:
        return {_path(path): own for path, own in super().parameters(shape, tensors).items()}


def _path(name: str) -> str:
    for stored, own in _RENAMED.items():
        name = name.replace(f".{stored}.", f".{own}.")
    return name
