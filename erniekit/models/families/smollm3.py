"""SmolLM3."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from erniekit.models.attention import AttentionConfig
from erniekit.models.families.llama import Llama
from erniekit.models.family import implementing


class SmolLM3(Llama):
    """Llama without RoPE in every fourth layer."""

    class_name = "SmolLM3ForCausalLM"
    defaults = {
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
    }
    implemented = implementing()  # Its `sliding_window` counts only with `use_sliding_window`.

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        attention = super().read_mixer(hf_config, number)
        has_rope = (number + 1) % hf_config["no_rope_layer_interval"]
        if "no_rope_layers" in hf_config:
            has_rope = hf_config["no_rope_layers"][number]  # Despite the name, 1 means RoPE.
        return attention if has_rope else dataclasses.replace(attention, rope=None)
