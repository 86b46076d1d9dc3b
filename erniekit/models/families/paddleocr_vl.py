"""PaddleOCR-VL, as it is published and as `transformers` saves it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.models.config import ModelConfig, VisionEncoderConfig
from erniekit.models.families.ernie4_5 import Ernie45
from erniekit.models.family import VisionFamily
from erniekit.models.layers import Linear
from erniekit.models.model import Model
from erniekit.models.rope import rope_options
from erniekit.models.tensor_refs import TensorRef
from erniekit.models.vision import VisionEncoder, VisionModel
from erniekit.models.vision_encoder import LayerNorm, SiglipEncoder
from erniekit.ops.reference import Ops

#: The prefix of a tensor's name in the files -> the prefix of its parameter's path.
_RENAMED = {
    r"model\.(?!visual|projector|language_model)": "model.language_model.",
    r"visual\.": "model.visual.",
    r"mlp_AR\.": "model.projector.",
}


class _Decoder(Ernie45):
    """Unlike in ERNIE 4.5, RoPE is not interleaved."""

    interleaves_rope = False


class PaddleOCRVL(VisionFamily):
    """A SigLIP encoder at native resolution, an MLP projector, and an ERNIE 4.5-sized decoder."""

    class_name = "PaddleOCRVLForConditionalGeneration"
    decoder = _Decoder()
    defaults = Ernie45.defaults
    vision_defaults = {"spatial_merge_size": 2}

    def with_defaults(self, config_json: Mapping[str, Any]) -> dict[str, Any]:
        hf_config = super().with_defaults(config_json)
        # `transformers` saves the published model's untied head, yet calls it tied at the top.
        text_config = hf_config.get("text_config", {})
        hf_config["tie_word_embeddings"] &= text_config.get("tie_word_embeddings", True)
        return hf_config

    def read_vision_config(self, hf_config: Mapping[str, Any]) -> VisionEncoderConfig:
        hf_vision = hf_config["vision_config"]
        return VisionEncoderConfig.from_hf(
            hf_vision,
            position_table_side=hf_vision["image_size"] // hf_vision["patch_size"],
            spatial_merge_size=hf_vision["spatial_merge_size"],
            interpolation="centres",
            rope_theta=float(rope_options(hf_vision)["rope_theta"]),
        )

    def read_mrope_axes(self, hf_config: Mapping[str, Any], frequencies: int) -> Iterator[int]:
        for axis, count in enumerate(rope_options(hf_config).get("mrope_section", (16, 24, 24))):
            yield from [axis] * count

    def build(self, config: ModelConfig, ops: Ops) -> Model:
        assert config.vision_config
        siglip, projector = SiglipEncoder(config.vision_config, ops), _Projector(config, ops)
        layers = {"model.visual.vision_model": siglip, "model.projector": projector}
        encoder = VisionEncoder.from_layers(config.vision_config, ops, siglip, projector)
        return VisionModel(config, ops, "model.language_model", layers, encoder)

    def map_weights(self, config: ModelConfig, tensors: list[TensorRef]) -> dict[str, TensorRef]:
        return {_parameter_path(tensor.name): tensor for tensor in tensors}

    def is_unused(self, config: ModelConfig, name: str) -> bool:
        return "packing_position_embedding" in name or ".vision_model.head." in name


class _Projector(nn.Layer):
    """Merges neighbouring patches into tokens, and maps them to the decoder's hidden size."""

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__()
        assert config.vision_config
        self._width = config.vision_config.merged_size
        self.pre_norm = LayerNorm(config.vision_config.hidden_size, 1e-5)
        self.linear_1 = Linear(self._width, self._width, True, ops)
        self.linear_2 = Linear(self._width, config.hidden_size, True, ops)

    def forward(self, states: Tensor) -> Tensor:
        merged = self.pre_norm(states).reshape([-1, self._width])
        return self.linear_2(functional.gelu(self.linear_1(merged)))


def _parameter_path(name: str) -> str:
    for stored, ours in _RENAMED.items():
        if match := re.match(stored, name):
            return ours + name[match.end() :]
    return name
