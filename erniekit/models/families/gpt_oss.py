"""OpenAI's gpt-oss, in its published MXFP4 files or unquantised."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from erniekit.models.attention import AttentionConfig
from erniekit.models.config import ModelConfig, stored_as
from erniekit.models.family import FULL, SLIDING, Family, implementing, layer_type
from erniekit.models.moe import MoEConfig
from erniekit.models.tensor_refs import Mxfp4TensorRef, TensorRef, WeightRef
from erniekit.ops.moe import ClampedSwiGLU

_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClampedMoEConfig(MoEConfig):
    """Experts whose activation is `ClampedSwiGLU`."""

    swiglu_alpha: float = stored_as("experts' swiglu_alpha")
    swiglu_limit: float = stored_as("experts' swiglu_limit")

    @property
    def activation(self) -> ClampedSwiGLU:
        return ClampedSwiGLU(alpha=self.swiglu_alpha, limit=self.swiglu_limit)


class GptOss(Family):
    """Attention sinks, a window in every other layer, and experts with biases in all."""

    class_name = "GptOssForCausalLM"
    defaults = {
        **{"num_key_value_heads": 8, "head_dim": 64, "attention_bias": True},
        **{"num_local_experts": 128, "num_experts_per_tok": 4},
        **{"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "rms_norm_eps": 1e-5},
        **{"sliding_window": 128, "rope_theta": 150000.0, "rope_parameters": _YARN},
    }
    implemented = implementing("quantization_config")
    layer_types = (FULL, SLIDING)

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        slides = layer_type(hf_config, number, 2) == SLIDING
        return AttentionConfig.from_hf(
            hf_config,
            window=hf_config["sliding_window"] if slides else None,
            qkv_bias=hf_config["attention_bias"],
            o_proj_bias=hf_config["attention_bias"],
            has_sinks=True,
        )

    def read_feed_forward(self, hf_config: Mapping[str, Any], number: int) -> MoEConfig:
        # The softmax over the top k logits equals the top k of the softmax, divided by their sum.
        return ClampedMoEConfig(
            num_experts=hf_config["num_local_experts"],
            top_k=hf_config["num_experts_per_tok"],
            intermediate_size=hf_config["intermediate_size"],
            swiglu_alpha=float(hf_config["swiglu_alpha"]),
            swiglu_limit=float(hf_config["swiglu_limit"]),
            has_biases=True,
            is_transposed=True,
            router_name="router",
        )

    def map_weights(self, config: ModelConfig, tensors: list[TensorRef]) -> Mapping[str, WeightRef]:
        stored = {tensor.name: tensor for tensor in tensors}
        stacks: dict[str, WeightRef] = {}
        for name in list(stored):
            if name.endswith("_proj"):
                stacks[f"{name}.weight"] = stored.pop(name)._replace(transposed=True)
            elif name.endswith("_proj_blocks"):
                stack = name.removesuffix("_blocks")
                blocks, scales = stored.pop(name), stored.pop(f"{stack}_scales", None)
                if not scales:
                    raise ValueError(f"lacks {stack}_scales")
                if len(blocks.shape) != 4 or scales.shape != blocks.shape[:3]:
                    raise ValueError(f"has the wrong shape for {name} or its scales")
                stacks[f"{stack}.weight"] = Mxfp4TensorRef(blocks, scales)
        return {**stored, **stacks}

    def saved_as(self, path: str, ref: WeightRef) -> WeightRef:
        """Tuned experts are saved unquantised: four bits would round their changes away."""
        if not isinstance(ref, Mxfp4TensorRef):
            return ref
        experts, outputs, inputs = ref.hf_shape
        name = path.removesuffix(".weight")
        return TensorRef(ref.blocks.file, name, [experts, inputs, outputs], transposed=True)

    def unsupported_options(self, hf_config: Mapping[str, Any]) -> Iterator[str]:
        yield from super().unsupported_options(hf_config)
        quantization = hf_config.get("quantization_config")
        if quantization is not None and quantization.get("quant_method") != "mxfp4":
            yield f"quantization_config: {quantization}"
