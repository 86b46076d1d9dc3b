"""SmolVLM and Idefics3: a SigLIP vision encoder on square tiles, and a Llama decoder."""

from collections.abc import Iterator, Mapping
from typing import Any

from paddle import Tensor, nn

from erniekit.models.config import ModelConfig, VisionEncoderConfig
from erniekit.models.families.llama import Llama
from erniekit.models.family import VisionFamily
from erniekit.models.layers import Linear, place
from erniekit.models.model import Model
from erniekit.models.vision import VisionEncoder, VisionModel
from erniekit.models.vision_encoder import SiglipEncoder
from erniekit.ops.reference import Ops


class Idefics3(VisionFamily):
    """Idefics3. A config that asks for a resampler is refused."""

    class_name = "Idefics3ForConditionalGeneration"
    decoder = Llama()
    defaults = {"scale_factor": 2}
    implemented = {
        **VisionFamily.implemented,
        "use_resampler": (False,),
        "qk_layer_norms": (False,),
    }
    vision_defaults = {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
    }

    def read_vision_config(self, hf_config: Mapping[str, Any]) -> VisionEncoderConfig:
        hf_vision = hf_config["vision_config"]
        side = hf_vision["image_size"] // hf_vision["patch_size"]
        merge_size = hf_config["scale_factor"]
        return VisionEncoderConfig.from_hf(
            hf_vision, position_table_side=side, spatial_merge_size=merge_size
        )

    def unsupported_options(self, hf_config: Mapping[str, Any]) -> Iterator[str]:
        yield from super().unsupported_options(hf_config)
        if (decoder := hf_config.get("text_config", {}).get("model_type", "llama")) != "llama":
            yield f"a decoder of type {decoder}"

    def build(self, config: ModelConfig, ops: Ops) -> Model:
        assert config.vision_config
        siglip, connector = SiglipEncoder(config.vision_config, ops), _Connector(config, ops)
        layers = {"model.vision_model": siglip, "model.connector": connector}
        encoder = VisionEncoder.from_layers(config.vision_config, ops, siglip, connector)
        return VisionModel(config, ops, "model.text_model", layers, encoder)


class SmolVLM(Idefics3):
    """SmolVLM, which is Idefics3 under another class name."""

    class_name = "SmolVLMForConditionalGeneration"


class _Connector(nn.Layer):
    """The projector: one linear layer on the merged patches of each token."""

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__()
        assert config.vision_config
        self._width = config.vision_config.merged_size
        place(self, "modality_projection.proj", Linear(self._width, config.hidden_size, False, ops))

    def forward(self, states: Tensor) -> Tensor:
        return self.modality_projection.proj(states.reshape([-1, self._width]))
