"""Llama 1 to 3, and models of their type such as SmolLM2."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.config import ModelConfig
from erniekit.models.family import Family


class Llama(Family):
    """Llama, with optional biases and no sliding window."""

    class_name = "LlamaForCausalLM"
    implemented = {**Family.implemented, "sliding_window": ()}

    def read_config(self, hf_config: Mapping[str, Any]) -> ModelConfig:
        bias = hf_config.get("attention_bias", False)
        mlp_bias = hf_config.get("mlp_bias", False)
        return ModelConfig.from_hf(hf_config, qkv_bias=bias, o_proj_bias=bias, mlp_bias=mlp_bias)
