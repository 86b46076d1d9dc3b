"""Qwen2 and Qwen2.5."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.config import ModelConfig
from erniekit.models.family import Family


class Qwen2(Family):
    """Qwen2: Llama with a bias on the query, key and value projections."""

    class_name = "Qwen2ForCausalLM"

    def read_config(self, hf_config: Mapping[str, Any]) -> ModelConfig:
        mlp_bias = hf_config.get("mlp_bias", False)
        return ModelConfig.from_hf(hf_config, qkv_bias=True, mlp_bias=mlp_bias)
