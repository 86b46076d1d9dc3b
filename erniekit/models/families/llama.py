"""Llama 1 to 3, and models of their type such as SmolLM2."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.attention import AttentionConfig
from erniekit.models.config import FeedForwardConfig
from erniekit.models.family import Family, implementing
from erniekit.models.mlp import MLPConfig


class Llama(Family):
    """Llama, with optional biases and no sliding window."""

    class_name = "LlamaForCausalLM"
    implemented = implementing(sliding_window=())

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        bias = hf_config.get("attention_bias", False)
        return AttentionConfig.from_hf(hf_config, qkv_bias=bias, o_proj_bias=bias)

    def read_feed_forward(self, hf_config: Mapping[str, Any], number: int) -> FeedForwardConfig:
        bias = hf_config.get("mlp_bias", False)
        return MLPConfig(intermediate_size=hf_config["intermediate_size"], bias=bias)
