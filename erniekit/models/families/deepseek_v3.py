"""DeepSeek-V3 and R1, and models of their type."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.attention import AttentionConfig, LatentAttentionConfig
from erniekit.models.config import FeedForwardConfig, ModelConfig
from erniekit.models.family import Family, implementing
from erniekit.models.moe import MoEConfig
from erniekit.models.rope import Rope, rope_options, yarn_magnitude


class DeepseekV3(Family):
    """Latent attention, and experts behind a sigmoid router after a few dense layers."""

    class_name = "DeepseekV3ForCausalLM"
    defaults: Mapping[str, Any] = {
        **{"q_lora_rank": 1536, "kv_lora_rank": 512, "rope_interleave": True},
        **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        **{"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
        **{"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
        **{"n_shared_experts": 1, "first_k_dense_replace": 3},
    }
    nullable: tuple[str, ...] = ("q_lora_rank",)
    implemented = implementing(
        scoring_func=("sigmoid",), topk_method=("noaux_tc",), moe_layer_freq=(1,)
    )

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        rotated, heads = hf_config["qk_rope_head_dim"], hf_config["num_attention_heads"]
        rope = Rope.from_hf(hf_config, rotated, interleaved=hf_config["rope_interleave"])
        options, multiplier = rope_options(hf_config), 1.0
        if rope.rope_type != "default" and options.get("mscale_all_dim"):
            multiplier = yarn_magnitude(options["factor"], options["mscale_all_dim"]) ** 2
        bias = hf_config.get("attention_bias", False)
        return LatentAttentionConfig(
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=hf_config["qk_nope_head_dim"] + rotated,
            value_dim=hf_config["v_head_dim"],
            q_lora_rank=hf_config["q_lora_rank"],
            kv_lora_rank=hf_config["kv_lora_rank"],
            rope=rope,
            score_multiplier=multiplier,
            qkv_bias=bias,
            o_proj_bias=bias,
        )

    def read_feed_forward(self, hf_config: Mapping[str, Any], number: int) -> FeedForwardConfig:
        if self.is_dense(hf_config, number):
            return super().read_feed_forward(hf_config, number)
        width = hf_config["moe_intermediate_size"]
        return MoEConfig(
            num_experts=hf_config["n_routed_experts"],
            top_k=hf_config["num_experts_per_tok"],
            intermediate_size=width,
            shared_expert_intermediate_size=width * hf_config["n_shared_experts"],
            scoring="sigmoid",
            num_groups=hf_config["n_group"],
            top_groups=hf_config["topk_group"],
            norm_topk_prob=hf_config["norm_topk_prob"],
            norm_min=1e-20,
            routed_scaling_factor=hf_config["routed_scaling_factor"],
            has_correction_bias=True,
            has_float32_router=True,
        )

    def is_dense(self, hf_config: Mapping[str, Any], number: int) -> bool:
        return number < hf_config["first_k_dense_replace"]

    def is_unused(self, config: ModelConfig, name: str) -> bool:
        """Skip the layer after the last, which predicts a second token for speculative decoding."""
        return name.startswith(f"model.layers.{config.num_hidden_layers}.")
