"""PaddleOCR-VL, as it is published and as `transformers` saves it."""

import re
from collections.abc import Mapping
from typing import Any

from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.models.config import ModelConfig, VisionEncoderConfig, VisionModelConfig
from erniekit.models.family import VisionFamily, vision_rope_theta
from erniekit.models.layers import Linear
from erniekit.models.model import Model
from erniekit.models.rope import rope_options
from erniekit.models.tensor_refs import TensorRef
from erniekit.models.vision import VisionEncoder, VisionModel
from erniekit.models.vision_encoder import LayerNorm, SiglipEncoder
from erniekit.ops.reference import Ops

#: The start of a stored name -> that of its path.
_RENAMED = {
    r"model\.(?!visual|projector|language_model)": "model.language_model.",
    r"visual\.": "model.visual.",
    r"mlp_AR\.": "model.projector.",
}


class PaddleOCRVL(VisionFamily):
    class_name = "PaddleOCRVLForConditionalGeneration"
    defaults = {
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    }
    tower_defaults = {"spatial_merge_size": 2}

    def given(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        given = super().given(settings)
        # `transformers` saves the published model's own head, and calls it tied at the top.
        given["tie_word_embeddings"] &= given.get("text_config", {}).get(
            "tie_word_embeddings", True
        )
        return given

    def shape(self, given: Mapping[str, Any]) -> ModelConfig:
        own = given["vision_config"]
        tower = VisionEncoderConfig.read(
            own,
            table_side=own["image_size"] // own["patch_size"],
            merge=own["spatial_merge_size"],
            fitting="centres",
            rope_theta=vision_rope_theta(own),
        )
        biases = dict.fromkeys(
            ("qkv_bias", "output_bias", "mlp_bias"), given.get("use_bias", False)
        )
        sections = rope_options(given).get("mrope_section", (16, 24, 24))
        axes = tuple(axis for axis, count in enumerate(sections) for _ in range(count))
        # Unlike ERNIE 4.5, whose shape it has, it rotates the halves of a head.
        return VisionModelConfig.of(ModelConfig.read(given, **biases), tower, axes)

    def build(self, shape: ModelConfig, ops: Ops) -> Model:
        assert isinstance(shape, VisionModelConfig)
        tower, projector = SiglipEncoder(shape.tower, ops), _Projector(shape, ops)
        layers = {"model.visual.vision_model": tower, "model.projector": projector}
        sight = VisionEncoder(
            shape.tower, ops, encode=tower, tower=[tower], align=projector, aligner=[projector]
        )
        return VisionModel(shape, ops, "model.language_model", layers, sight)

    def parameters(self, shape: ModelConfig, tensors: list[TensorRef]) -> dict[str, TensorRef]:
        return {_path_of(tensor.name): tensor for tensor in tensors}

    def is_unused(self, name: str) -> bool:
        return "packing_position_embedding" in name or ".vision_model.head." in name


class _Projector(nn.Layer):
    def __init__(self, shape: VisionModelConfig, ops: Ops) -> None:
        super().__init__()
        self._width = shape.tower.cell_width
        self.pre_norm = LayerNorm(shape.tower.width, 1e-5)
        self.linear_1 = Linear(self._width, self._width, True, ops)
        self.linear_2 = Linear(self._width, shape.hidden_size, True, ops)

    def forward(self, states: Tensor) -> Tensor:
        cells = self.pre_norm(states).reshape([-1, self._width])
        return self.linear_2(functional.gelu(self.linear_1(cells)))


def _path_of(name: str) -> str:
    matches = ((re.match(start, name), path) for start, path in _RENAMED.items())
    return next((path + name[match.end() :] for match, path in matches if match), name)
