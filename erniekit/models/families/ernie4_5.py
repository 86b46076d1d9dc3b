"""ERNIE 4.5, dense and MoE, in the layouts of its `-PT` and `-Paddle` repositories."""

from collections.abc import Iterator, Mapping
from typing import Any

from erniekit.models.attention import AttentionConfig, head_dim_of
from erniekit.models.config import FeedForwardConfig, ModelConfig
from erniekit.models.family import Family, implementing, stack_experts
from erniekit.models.mlp import MLPConfig
from erniekit.models.moe import MoEConfig
from erniekit.models.rope import Rope
from erniekit.models.tensor_refs import TensorRef, WeightRef


class Ernie45(Family):
    """Dense ERNIE 4.5: Llama with interleaved RoPE."""

    class_name = "Ernie4_5ForCausalLM"
    defaults: Mapping[str, Any] = {
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    }
    interleaves_rope = True

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        rope = Rope.from_hf(hf_config, head_dim_of(hf_config), interleaved=self.interleaves_rope)
        bias = hf_config.get("use_bias", False)
        return AttentionConfig.from_hf(hf_config, rope=rope, qkv_bias=bias, o_proj_bias=bias)

    def read_feed_forward(self, hf_config: Mapping[str, Any], number: int) -> FeedForwardConfig:
        bias = hf_config.get("use_bias", False)
        return MLPConfig(intermediate_size=hf_config["intermediate_size"], bias=bias)

    def map_weights(self, config: ModelConfig, tensors: list[TensorRef]) -> Mapping[str, WeightRef]:
        if any(tensor.name.startswith("ernie.") for tensor in tensors):
            return stack_experts(config, dict(_from_paddle_layout(config, tensors)))
        return super().map_weights(config, tensors)

    def saved_as(self, path: str, ref: WeightRef) -> WeightRef:
        """Write the layout of `transformers`, whichever the base has."""
        return TensorRef(ref.parts[0].file, path, ref.hf_shape)


def _from_paddle_layout(
    config: ModelConfig, tensors: list[TensorRef]
) -> Iterator[tuple[str, TensorRef]]:
    """Map the tensors of a `-Paddle` repository, where weights are [in, out] and some are fused."""
    attention = config.layers[0].mixer
    assert isinstance(attention, AttentionConfig)
    query_width = attention.num_heads * attention.head_dim
    key_width = attention.num_kv_heads * attention.head_dim
    for tensor in tensors:
        fused = {
            "qkv_proj": {"q_proj": query_width, "k_proj": key_width, "v_proj": key_width},
            # Despite its name, the gate comes first.
            "up_gate_proj": dict.fromkeys(("gate_proj", "up_proj"), sum(tensor.shape[-1:]) // 2),
        }
        path = tensor.name.replace("ernie.", "model.", 1)
        layer = path.split(".")[-2:][0]
        is_table = layer in ("embed_tokens", "moe_statics")
        tensor = tensor._replace(transposed=len(tensor.shape) == 2 and not is_table)
        if layer in fused and tensor.shape[-1] == sum(fused[layer].values()):
            start = 0
            for part, width in fused[layer].items():
                shape, columns = [*tensor.shape[:-1], width], slice(start, start + width)
                yield path.replace(layer, part), tensor._replace(shape=shape, columns=columns)
                start += width
        else:
            yield path, tensor


class Ernie45Moe(Ernie45):
    """ERNIE 4.5 MoE, with shared experts, a float32 router and a correction bias."""

    class_name = "Ernie4_5_MoeForCausalLM"
    defaults = {
        **{key: value for key, value in Ernie45.defaults.items() if key != "head_dim"},
        "moe_num_experts": 64,
        "moe_k": 6,
        "moe_intermediate_size": 1536,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": -1,
        "moe_layer_interval": 1,
        "moe_norm_min": 1e-12,
        "moe_use_aux_free": True,
    }
    implemented = {
        **implementing("moe_num_experts", "num_experts"),
        "use_bias": (False,),
        "moe_gate_act": ("softmax",),
        "moe_group_experts": (False,),
        "moe_norm_gate_logits": (True,),
        "moe_use_token_type_bias": (False,),
    }

    def read_feed_forward(self, hf_config: Mapping[str, Any], number: int) -> FeedForwardConfig:
        first, last = hf_config["moe_layer_start_index"], hf_config["moe_layer_end_index"]
        indices = range(hf_config["num_hidden_layers"])[first : None if last == -1 else last + 1]
        if number not in indices or (number + 1) % hf_config["moe_layer_interval"]:
            return super().read_feed_forward(hf_config, number)
        width = hf_config["moe_intermediate_size"]
        return MoEConfig(
            num_experts=hf_config["moe_num_experts"],
            top_k=hf_config["moe_k"],
            intermediate_size=width,
            shared_expert_intermediate_size=width * hf_config["moe_num_shared_experts"],
            norm_min=hf_config["moe_norm_min"],
            has_correction_bias=True,
            ignores_correction_bias=not hf_config["moe_use_aux_free"],
            has_float32_router=True,
        )

    def map_weights(self, config: ModelConfig, tensors: list[TensorRef]) -> Mapping[str, WeightRef]:
        refs = super().map_weights(config, tensors).items()
        return {path.replace("mlp.moe_statics", "mlp.gate.moe_statics"): ref for path, ref in refs}

    def saved_as(self, path: str, ref: WeightRef) -> WeightRef:
        """Keep the base model's names and layout."""
        return ref

    def is_unused(self, config: ModelConfig, name: str) -> bool:
        """Skip the multi-token prediction layer, which only speculative decoding uses."""
        return ".mtp_" in f".{name}"
