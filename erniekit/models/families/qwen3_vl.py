"""Dense Qwen3-VL. Besides its last layer, some of the tower's others reach the decoder too."""

import math
from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.models.config import ModelConfig, VisionEncoderConfig, VisionModelConfig
from erniekit.models.families.qwen3 import Qwen3
from erniekit.models.family import VisionFamily, vision_rope_theta
from erniekit.models.layers import Linear, place
from erniekit.models.model import Model
from erniekit.models.rope import rope_options
from erniekit.models.vision import VisionEncoder, VisionModel
from erniekit.models.vision_encoder import (
    LayerNames,
    LayerNorm,
    PatchEmbedding,
    Patches,
    PositionTable,
    VisionEncoderLayer,
)
from erniekit.ops.reference import Ops

_NAMES = LayerNames(
    ("norm1", "norm2"), ("attn.qkv",), "attn.proj", ("mlp.linear_fc1", "mlp.linear_fc2")
)


class Qwen3VL(VisionFamily):
    class_name = "Qwen3VLForConditionalGeneration"
    defaults = {"head_dim": 128, "rope_theta": 5e5}
    implemented = {**VisionFamily.implemented, "mrope_interleaved": (True,)}

    def shape(self, given: Mapping[str, Any]) -> ModelConfig:
        own, decoder = given["vision_config"], Qwen3().shape(given)
        tower = VisionEncoderConfig.read(
            own | {"num_hidden_layers": own["depth"], "num_attention_heads": own["num_heads"]},
            table_side=math.isqrt(own["num_position_embeddings"]),
            merge=own["spatial_merge_size"],
            fitting="corners",
            rope_theta=vision_rope_theta(own),
            frames=own["temporal_patch_size"],
            taps=tuple(own["deepstack_visual_indexes"]),
        )
        # Time, row and column take turns, until the last two have had their shares.
        shares = rope_options(given).get("mrope_section", (24, 20, 20))
        axes = (n % 3 * (n // 3 < shares[n % 3]) for n in range(decoder.head_dim // 2))
        return VisionModelConfig.of(decoder, tower, tuple(axes))

    def build(self, shape: ModelConfig, ops: Ops) -> Model:
        assert isinstance(shape, VisionModelConfig)
        visual = _Visual(shape, ops)
        sight = VisionEncoder(
            shape.tower,
            ops,
            encode=visual.encode,
            tower=[visual.patch_embed, visual.pos_embed, visual.blocks],
            align=visual.align,
            aligner=[visual.merger, visual.deepstack_merger_list],
        )
        return VisionModel(shape, ops, "model.language_model", {"model.visual": visual}, sight)


class _Visual(nn.Layer):
    def __init__(self, shape: VisionModelConfig, ops: Ops) -> None:
        super().__init__()
        self._tower = tower = shape.tower
        place(self, "patch_embed.proj", PatchEmbedding(tower))
        self.pos_embed = PositionTable(tower)
        self.blocks = nn.LayerList(
            [VisionEncoderLayer(tower, ops, _NAMES) for _ in range(tower.layers)]
        )
        self.merger = _Merger(shape, tower.width, ops)
        self.deepstack_merger_list = nn.LayerList(
            [_Merger(shape, tower.cell_width, ops) for _ in tower.taps]
        )

    def encode(self, patches: Patches, recomputes: bool) -> Tensor:
        hidden, tapped = self.pos_embed(patches) + self.patch_embed.proj(patches), []
        for number, block in enumerate(self.blocks):
            hidden = block(hidden, patches, recomputes)
            tapped += [hidden] * (number in self._tower.taps)
        return paddle.concat([hidden, *tapped], 1)

    def align(self, states: Tensor) -> Tensor:
        mergers = [self.merger, *self.deepstack_merger_list]
        parts = states.split([self._tower.width] * len(mergers), 1)
        return paddle.concat([merger(part) for merger, part in zip(mergers, parts)], 1)


class _Merger(nn.Layer):
    def __init__(self, shape: VisionModelConfig, normalised_width: int, ops: Ops) -> None:
        super().__init__()
        self._width = shape.tower.cell_width
        self.norm = LayerNorm(normalised_width, 1e-6)
        self.linear_fc1 = Linear(self._width, self._width, True, ops)
        self.linear_fc2 = Linear(self._width, shape.hidden_size, True, ops)

    def forward(self, states: Tensor) -> Tensor:
        cells = self.norm(states).reshape([-1, self._width])
        return self.linear_fc2(functional.gelu(self.linear_fc1(cells)))
