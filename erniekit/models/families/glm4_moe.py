"""GLM-4.5 to 4.7, which have DeepSeek-V3's experts."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.attention import AttentionConfig
from erniekit.models.families.deepseek_v3 import DeepseekV3

_COMMON_DEFAULTS = {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}


class Glm4Moe(DeepseekV3):
    """GLM-4.5, 4.5-Air, 4.6 and 4.7: grouped-query attention with RoPE on half of a head."""

    class_name = "Glm4MoeForCausalLM"
    defaults = {
        **DeepseekV3.defaults,
        **_COMMON_DEFAULTS,
        **{"num_key_value_heads": 8, "partial_rotary_factor": 0.5},
        **{"n_routed_experts": 128, "moe_intermediate_size": 1408, "routed_scaling_factor": 1.0},
    }
    implemented = {k: v for k, v in DeepseekV3.implemented.items() if k != "partial_rotary_factor"}

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        bias, has_norms = (hf_config.get(key, False) for key in ("attention_bias", "use_qk_norm"))
        return AttentionConfig.from_hf(hf_config, qkv_bias=bias, qk_norm=has_norms)


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash, which has DeepSeek-V3's latent attention too."""

    class_name = "Glm4MoeLiteForCausalLM"
    defaults = {
        **DeepseekV3.defaults,
        **_COMMON_DEFAULTS,
        **{"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256},
        **{"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536},
        "routed_scaling_factor": 1.8,
    }

    def is_dense(self, hf_config: Mapping[str, Any], number: int) -> bool:
        if "mlp_layer_types" in hf_config:
            return hf_config["mlp_layer_types"][number] != "sparse"
        return super().is_dense(hf_config, number)
