"""Llama 1 to 3, and models of their type such as SmolLM2."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.config import ModelConfig
from erniekit.models.family import Family


class Llama(Family):
    class_name = "LlamaForCausalLM"
    implemented = {**Family.implemented, "sliding_window": ()}

    def shape(self, given: Mapping[str, Any]) -> ModelConfig:
        bias = given.get("attention_bias", False)
        return ModelConfig.read(
            given, qkv_bias=bias, output_bias=bias, mlp_bias=given.get("mlp_bias", False)
        )
