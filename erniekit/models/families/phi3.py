"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.attention import AttentionConfig
from erniekit.models.config import FeedForwardConfig
from erniekit.models.family import Family, implementing
from erniekit.models.mlp import MLPConfig
from erniekit.models.rope import rope_options


class Phi3(Family):
    """Llama with fused projections, and perhaps a sliding window, partial RoPE or LongRoPE.

    The projections stay fused, since `peft` puts one adapter on each.
    """

    class_name = "Phi3ForCausalLM"
    defaults = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    }
    implemented = implementing(
        "partial_rotary_factor",
        rope_type=("default", "longrope"),
        resid_pdrop=(0,),
        embd_pdrop=(0,),
        attention_bias=(False,),
        mlp_bias=(False,),
        lm_head_bias=(False,),
    )

    def with_defaults(self, config_json: Mapping[str, Any]) -> dict[str, Any]:
        hf_config = super().with_defaults(config_json)
        options = rope_options(hf_config)
        if options["rope_type"] in ("su", "yarn"):  # Earlier names of LongRoPE in this family.
            hf_config["rope_scaling"] = options | {"rope_type": "longrope"}
        return hf_config

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        window = hf_config.get("sliding_window")
        return AttentionConfig.from_hf(hf_config, window=window, fuses_qkv=True)

    def read_feed_forward(self, hf_config: Mapping[str, Any], number: int) -> FeedForwardConfig:
        return MLPConfig(intermediate_size=hf_config["intermediate_size"], fuses_gate_up=True)
