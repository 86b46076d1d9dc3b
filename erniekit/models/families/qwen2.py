"""Qwen2 and Qwen2.5."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.config import ModelConfig
from erniekit.models.family import Family


class Qwen2(Family):
    class_name = "Qwen2ForCausalLM"

    def shape(self, given: Mapping[str, Any]) -> ModelConfig:
        return ModelConfig.read(given, qkv_bias=True, mlp_bias=given.get("mlp_bias", False))
