"""Qwen3-VL-MoE: Qwen3-VL with the experts of Qwen3-MoE."""

from collections.abc import Mapping

from erniekit.models.config import ModelConfig
from erniekit.models.families.qwen3 import Qwen3Moe
from erniekit.models.families.qwen3_vl import Qwen3VL
from erniekit.models.moe import MoEConfig
from erniekit.models.tensor_refs import TensorRef, WeightRef


class Qwen3VLMoe(Qwen3VL):
    """Its routing weights are always normalised, and its published experts are transposed."""

    class_name = "Qwen3VLMoeForConditionalGeneration"
    decoder = Qwen3Moe()
    defaults = {
        **Qwen3Moe.defaults,
        "rope_theta": 5e5,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "norm_topk_prob": True,
    }
    implemented = {
        **{key: own for key, own in Qwen3VL.implemented.items() if key != "num_experts"},
        "norm_topk_prob": (True,),
    }

    def map_weights(self, config: ModelConfig, tensors: list[TensorRef]) -> Mapping[str, WeightRef]:
        """Tell the published [experts, in, out] by its shape, as `transformers` does."""
        refs = dict(super().map_weights(config, tensors))
        for number, layer in enumerate(config.layers):
            if not isinstance(layer.feed_forward, MoEConfig):
                continue
            width, hidden = layer.feed_forward.intermediate_size, config.hidden_size
            for name, shape in (("gate_up", [2 * width, hidden]), ("down", [hidden, width])):
                path = f"model.language_model.layers.{number}.mlp.experts.{name}_proj.weight"
                ref = refs.get(path)
                if isinstance(ref, TensorRef) and ref.shape[1:] != shape:
                    refs[path] = ref._replace(transposed=True)
        return refs
