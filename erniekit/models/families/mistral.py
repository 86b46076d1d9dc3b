"""Mistral 7B, Nemo and Small."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.attention import AttentionConfig
from erniekit.models.family import Family


class Mistral(Family):
    """Llama with a sliding window in every layer, unless `sliding_window` is null."""

    class_name = "MistralForCausalLM"
    defaults = {"num_key_value_heads": 8, "sliding_window": 4096}
    nullable = ("sliding_window",)

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        return AttentionConfig.from_hf(hf_config, window=hf_config["sliding_window"])
