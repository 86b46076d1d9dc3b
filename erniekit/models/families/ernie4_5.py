"""ERNIE 4.5, dense and MoE, in the layouts of its `-PT` and `-Paddle` repositories."""

from collections.abc import Iterator, Mapping
from typing import Any

from erniekit.models.config import ModelConfig, MoEConfig
from erniekit.models.family import Family, MoEFamily
from erniekit.models.tensor_refs import Source, TensorRef


class Ernie45(Family):
    """Dense ERNIE 4.5, in the layouts of its `-PT` and `-Paddle` repositories."""

    class_name = "Ernie4_5ForCausalLM"
    defaults = {
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    }

    def shape(self, given: Mapping[str, Any]) -> ModelConfig:
        biases = dict.fromkeys(
            ("qkv_bias", "output_bias", "mlp_bias"), given.get("use_bias", False)
        )
        return ModelConfig.read(given, rope_interleaved=True, **biases)

    def parameters(self, shape: ModelConfig, tensors: list[TensorRef]) -> Mapping[str, Source]:
        if any(tensor.name.startswith("ernie.") for tensor in tensors):
            return dict(_from_paddle_layout(shape, tensors))
        return super().parameters(shape, tensors)


def _from_paddle_layout(
    shape: ModelConfig, tensors: list[TensorRef]
) -> Iterator[tuple[str, TensorRef]]:
    """Every linear layer is [in, out] there, and some lie side by side."""
    query_width = shape.num_attention_heads * shape.head_dim
    key_width = shape.num_key_value_heads * shape.head_dim
    for tensor in tensors:
        fused = {
            "qkv_proj": {"q_proj": query_width, "k_proj": key_width, "v_proj": key_width},
            # Despite its name, the gate comes first.
            "up_gate_proj": dict.fromkeys(("gate_proj", "up_proj"), sum(tensor.shape[-1:]) // 2),
        }
        path = tensor.name.replace("ernie.", "model.", 1)
        layer = path.split(".")[-2:][0]
        is_table = layer in ("embed_tokens", "moe_statics")
        tensor = tensor._replace(flipped=len(tensor.shape) == 2 and not is_table)
        if layer in fused and tensor.shape[-1] == sum(fused[layer].values()):
            start = 0
            for part, width in fused[layer].items():
                columns = slice(start, start := start + width)
                dimensions = [*tensor.shape[:-1], width]
                yield path.replace(layer, part), tensor._replace(shape=dimensions, columns=columns)
        else:
            yield path, tensor


class Ernie45Moe(MoEFamily):
    """ERNIE 4.5's mixtures of experts, in the layouts of their `-PT` and `-Paddle` repositories."""

    class_name = "Ernie4_5_MoeForCausalLM"
    dense = Ernie45()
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
        **MoEFamily.implemented,
        "use_bias": (False,),
        "moe_gate_act": ("softmax",),
        "moe_group_experts": (False,),
        "moe_norm_gate_logits": (True,),
        "moe_use_token_type_bias": (False,),
    }

    def experts(self, given: Mapping[str, Any]) -> MoEConfig:
        first, last = given["moe_layer_start_index"], given["moe_layer_end_index"]
        numbers = range(given["num_hidden_layers"])[first : None if last == -1 else last + 1]
        return MoEConfig(
            count=given["moe_num_experts"],
            chosen=given["moe_k"],
            width=given["moe_intermediate_size"],
            layers=tuple(n for n in numbers if (n + 1) % given["moe_layer_interval"] == 0),
            shared_width=given["moe_intermediate_size"] * given["moe_num_shared_experts"],
            least_sum=given["moe_norm_min"],
            has_correction=True,
            ignores_correction=not given["moe_use_aux_free"],
            has_exact_router=True,
        )

    def parameters(self, shape: ModelConfig, tensors: list[TensorRef]) -> Mapping[str, Source]:
        sources = super().parameters(shape, tensors).items()
        return {
            path.replace("mlp.moe_statics", "mlp.gate.moe_statics"): own for path, own in sources
        }

    def is_unused(self, name: str) -> bool:
        """The layer that predicts a second token, for speculative decoding."""
        return ".mtp_" in f".{name}"
