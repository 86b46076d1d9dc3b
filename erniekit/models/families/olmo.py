"""OLMo 2 and OLMo 3."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from erniekit.models.attention import AttentionConfig
from erniekit.models.config import POST_NORMS
from erniekit.models.family import FULL, SLIDING, Family, layer_type
from erniekit.models.rope import Rope


class Olmo2(Family):
    """Norms on the results of each part and not on its input, and QK norms over all heads."""

    class_name = "Olmo2ForCausalLM"
    defaults: Mapping[str, Any] = {"rms_norm_eps": 1e-5}
    norms = POST_NORMS

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        bias = hf_config.get("attention_bias", False)
        return AttentionConfig.from_hf(
            hf_config, qkv_bias=bias, o_proj_bias=bias, qk_norm=True, qk_norm_over="all heads"
        )


class Olmo3(Olmo2):
    """OLMo 2 with a sliding window in three layers of four. Only the fourth scales its RoPE."""

    class_name = "Olmo3ForCausalLM"
    defaults = {**Olmo2.defaults, "rope_theta": 5e5, "sliding_window": 4096}
    layer_types = (FULL, SLIDING)

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        attention, kind = super().read_mixer(hf_config, number), layer_type(hf_config, number, 4)
        if kind == SLIDING:
            hf_config = {**hf_config, "rope_scaling": None}
        rope = Rope.from_hf(hf_config, attention.head_dim, layer_type=kind)
        window = hf_config["sliding_window"] if kind == SLIDING else None
        return dataclasses.replace(attention, rope=rope, window=window)
