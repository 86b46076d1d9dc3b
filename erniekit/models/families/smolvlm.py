"""SmolVLM and Idefics3: a SigLIP tower on square tiles, before a Llama."""

from collections.abc import Iterator, Mapping
from typing import Any

from paddle import Tensor, nn

from erniekit.models.config import ModelConfig, VisionEncoderConfig, VisionModelConfig
from erniekit.models.families.llama import Llama
from erniekit.models.family import VisionFamily
from erniekit.models.layers import Linear, place
from erniekit.models.model import Model
from erniekit.models.vision import VisionEncoder, VisionModel
from erniekit.models.vision_encoder import SiglipEncoder
from erniekit.ops.reference import Ops


class Idefics3(VisionFamily):
    class_name = "Idefics3ForConditionalGeneration"
    defaults = {"scale_factor": 2}
    implemented = {
        **VisionFamily.implemented,
        "use_resampler": (False,),
        "qk_layer_norms": (False,),
    }
    tower_defaults = {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
    }

    def shape(self, given: Mapping[str, Any]) -> ModelConfig:
        own = given["vision_config"]
        side = own["image_size"] // own["patch_size"]
        tower = VisionEncoderConfig.read(own, table_side=side, merge=given["scale_factor"])
        return VisionModelConfig.of(Llama().shape(given), tower)

    def not_implemented(self, given: Mapping[str, Any]) -> Iterator[str]:
        yield from super().not_implemented(given)
        if (decoder := given.get("text_config", {}).get("model_type", "llama")) != "llama":
            yield f"a decoder of type {decoder}"

    def build(self, shape: ModelConfig, ops: Ops) -> Model:
        assert isinstance(shape, VisionModelConfig)
        tower, connector = SiglipEncoder(shape.tower, ops), _Connector(shape, ops)
        layers = {"model.vision_model": tower, "model.connector": connector}
        sight = VisionEncoder(
            shape.tower, ops, encode=tower, tower=[tower], align=connector, aligner=[connector]
        )
        return VisionModel(shape, ops, "model.text_model", layers, sight)


class SmolVLM(Idefics3):
    class_name = "SmolVLMForConditionalGeneration"


class _Connector(nn.Layer):
    def __init__(self, shape: VisionModelConfig, ops: Ops) -> None:
        super().__init__()
        self._width = shape.tower.cell_width
        place(self, "modality_projection.proj", Linear(self._width, shape.hidden_size, False, ops))

    def forward(self, states: Tensor) -> Tensor:
        return self.modality_projection.proj(states.reshape([-1, self._width]))
