"""Dense Qwen3-VL. Some inner layers of its vision encoder also feed the decoder (DeepStack)."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.models import vision_encoder as vit
from erniekit.models.config import ModelConfig, VisionEncoderConfig
from erniekit.models.families.qwen3 import Qwen3
from erniekit.models.family import Family, VisionFamily
from erniekit.models.layers import Linear, place
from erniekit.models.model import Model
from erniekit.models.rope import rope_options
from erniekit.models.vision import VisionEncoder, VisionModel
from erniekit.ops.reference import Ops

_NAMES = vit.LayerNames(
    ("norm1", "norm2"), ("attn.qkv",), "attn.proj", ("mlp.linear_fc1", "mlp.linear_fc2")
)


class Qwen3VL(VisionFamily):
    """A vision transformer at native resolution, and a Qwen3 decoder with interleaved M-RoPE."""

    class_name = "Qwen3VLForConditionalGeneration"
    decoder: Family = Qwen3()
    defaults: Mapping[str, Any] = {"head_dim": 128, "rope_theta": 5e5}
    #: The default, for a config.json that has none.
    mrope_section = (24, 20, 20)
    implemented = {**VisionFamily.implemented, "mrope_interleaved": (True,)}

    def read_vision_config(self, hf_config: Mapping[str, Any]) -> VisionEncoderConfig:
        hf_vision = hf_config["vision_config"]
        depth, heads = hf_vision["depth"], hf_vision["num_heads"]
        return VisionEncoderConfig.from_hf(
            hf_vision | {"num_hidden_layers": depth, "num_attention_heads": heads},
            position_table_side=math.isqrt(hf_vision["num_position_embeddings"]),
            spatial_merge_size=hf_vision["spatial_merge_size"],
            interpolation="corners",
            rope_theta=float(rope_options(hf_vision)["rope_theta"]),
            temporal_patch_size=hf_vision["temporal_patch_size"],
            deepstack_layers=tuple(hf_vision.get("deepstack_visual_indexes", ())),
        )

    def read_mrope_axes(self, hf_config: Mapping[str, Any], frequencies: int) -> Iterator[int]:
        """Cycle through time, row and column. Past its section, an axis yields to time."""
        sections = rope_options(hf_config).get("mrope_section", self.mrope_section)
        for frequency in range(frequencies):
            cycle, axis = divmod(frequency, 3)
            yield axis if cycle < sections[axis] else 0

    def build(self, config: ModelConfig, ops: Ops) -> Model:
        assert config.vision_config
        visual = _Visual(config, ops)
        encoder = VisionEncoder(
            config.vision_config,
            ops,
            encode=visual.encode,
            backbone=[visual.patch_embed, visual.pos_embed, visual.blocks],
            project=visual.project,
            projector=[visual.merger, visual.deepstack_merger_list],
        )
        return VisionModel(config, ops, "model.language_model", {"model.visual": visual}, encoder)


class _Visual(nn.Layer):
    """The vision transformer and its projectors, under the names that `transformers` gives them."""

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__()
        assert config.vision_config
        self._config = vision = config.vision_config
        place(self, "patch_embed.proj", vit.PatchEmbedding(vision))
        self.pos_embed = vit.PositionTable(vision)
        self.blocks = nn.LayerList(
            [vit.VisionEncoderLayer(vision, ops, _NAMES) for _ in range(vision.num_hidden_layers)]
        )
        self.merger = _Merger(config, vision.hidden_size, ops)
        self.deepstack_merger_list = nn.LayerList(
            [_Merger(config, vision.merged_size, ops) for _ in vision.deepstack_layers]
        )

    def encode(self, patches: vit.Patches, gradient_checkpointing: bool) -> Tensor:
        """Return each patch's last hidden state, followed in its row by the DeepStack layers'."""
        hidden = self.pos_embed(patches) + self.patch_embed.proj(patches)
        deepstack = []
        for index, block in enumerate(self.blocks):
            hidden = block(hidden, patches, gradient_checkpointing)
            if index in self._config.deepstack_layers:
                deepstack.append(hidden)
        return paddle.concat([hidden, *deepstack], 1)

    def project(self, states: Tensor) -> Tensor:
        """Put each part of the output of `encode` through its own merger."""
        mergers = [self.merger, *self.deepstack_merger_list]
        parts = states.split([self._config.hidden_size] * len(mergers), 1)
        return paddle.concat([merger(part) for merger, part in zip(mergers, parts)], 1)


class _Merger(nn.Layer):
    """A projector. It normalises each patch or each merged token, as `norm_size` says."""

    def __init__(self, config: ModelConfig, norm_size: int, ops: Ops) -> None:
        super().__init__()
        assert config.vision_config
        self._width = config.vision_config.merged_size
        self.norm = vit.LayerNorm(norm_size, 1e-6)
        self.linear_fc1 = Linear(self._width, self._width, True, ops)
        self.linear_fc2 = Linear(self._width, config.hidden_size, True, ops)

    def forward(self, states: Tensor) -> Tensor:
        merged = self.norm(states).reshape([-1, self._width])
        return self.linear_fc2(functional.gelu(self.linear_fc1(merged)))
