"""Qwen2.5-VL. Most layers of its vision encoder attend only within windows."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.models import vision_encoder as vit
from erniekit.models.config import ModelConfig, VisionEncoderConfig
from erniekit.models.families.qwen2 import Qwen2
from erniekit.models.family import VisionFamily, implementing
from erniekit.models.layers import Linear, RMSNorm, place
from erniekit.models.model import Model
from erniekit.models.rope import rope_options
from erniekit.models.tensor_refs import TensorRef
from erniekit.models.vision import VisionEncoder, VisionModel
from erniekit.ops.reference import Ops

_NAMES = vit.LayerNames(
    ("norm1", "norm2"),
    ("attn.qkv",),
    "attn.proj",
    ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
)


class Qwen25VL(VisionFamily):
    """A vision transformer at native resolution, and a Qwen2 decoder with M-RoPE in sections."""

    class_name = "Qwen2_5_VLForConditionalGeneration"
    decoder = Qwen2()
    defaults = {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
    vision_defaults = {
        "depth": 32,
        "intermediate_size": 3420,
        "num_heads": 16,
        "patch_size": 14,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "window_size": 112,
        "fullatt_block_indexes": (7, 15, 23, 31),
    }
    implemented = implementing("vision_config")
    implemented_in_vision = {**VisionFamily.implemented_in_vision, "hidden_act": ("silu", "swish")}

    def with_defaults(self, config_json: Mapping[str, Any]) -> dict[str, Any]:
        hf_config = super().with_defaults(config_json)
        # The published files name plain frequencies after their three axes.
        if (options := rope_options(hf_config))["rope_type"] == "mrope":
            hf_config["rope_scaling"] = options | {"rope_type": "default"}
        # Some releases of `transformers` save a tied head's flag only with the decoder's keys.
        if hf_config.get("text_config", {}).get("tie_word_embeddings"):
            hf_config["tie_word_embeddings"] = True
        return hf_config

    def read_vision_config(self, hf_config: Mapping[str, Any]) -> VisionEncoderConfig:
        hf_vision = hf_config["vision_config"]
        depth, heads = hf_vision["depth"], hf_vision["num_heads"]
        merge = hf_vision["spatial_merge_size"]
        tokens_across = hf_vision["window_size"] // merge // hf_vision["patch_size"]
        if tokens_across < 1:
            raise ValueError(f"its window_size is {hf_vision['window_size']}")
        return VisionEncoderConfig.from_hf(
            hf_vision | {"num_hidden_layers": depth, "num_attention_heads": heads},
            spatial_merge_size=merge,
            rope_theta=float(rope_options(hf_vision)["rope_theta"]),
            temporal_patch_size=hf_vision["temporal_patch_size"],
            window_size=tokens_across * merge,
            full_attention_layers=tuple(hf_vision["fullatt_block_indexes"]),
        )

    def read_mrope_axes(self, hf_config: Mapping[str, Any], frequencies: int) -> Iterator[int]:
        for axis, count in enumerate(rope_options(hf_config).get("mrope_section", (16, 24, 24))):
            yield from [axis] * count

    def build(self, config: ModelConfig, ops: Ops) -> Model:
        assert config.vision_config
        visual = _Visual(config.vision_config, config.hidden_size, ops)
        encoder = VisionEncoder(
            config.vision_config,
            ops,
            encode=visual.encode,
            backbone=[visual.patch_embed, visual.blocks],
            project=visual.merger,
            projector=[visual.merger],
        )
        return VisionModel(config, ops, "model.language_model", {"model.visual": visual}, encoder)

    def map_weights(self, config: ModelConfig, tensors: list[TensorRef]) -> dict[str, TensorRef]:
        refs = {}
        for tensor in tensors:
            path = re.sub(
                r"^model\.(?!visual|language_model)", "model.language_model.", tensor.name
            )
            refs[re.sub(r"^visual\.", "model.visual.", path)] = tensor
        return refs


class _Visual(nn.Layer):
    """The vision transformer and its projector, under the names that `transformers` gives them."""

    def __init__(self, config: VisionEncoderConfig, outputs: int, ops: Ops) -> None:
        super().__init__()
        place(self, "patch_embed.proj", vit.PatchEmbedding(config, bias=False))
        self.blocks = nn.LayerList(
            [
                _Block(config, ops, _NAMES, windowed=number not in config.full_attention_layers)
                for number in range(config.num_hidden_layers)
            ]
        )
        self.merger = _Merger(config, outputs, ops)

    def encode(self, patches: vit.Patches, gradient_checkpointing: bool) -> Tensor:
        hidden = self.patch_embed.proj(patches)
        for block in self.blocks:
            hidden = block(hidden, patches, gradient_checkpointing)
        return patches.in_token_order(hidden)


class _Block(vit.VisionEncoderLayer):
    """A layer with RMSNorm and SwiGLU."""

    def _build_norm(self) -> nn.Layer:
        return RMSNorm(self._config.hidden_size, self._config.layer_norm_eps, self._ops)

    def _activate(self, *inner: Tensor) -> Tensor:
        return self._ops.swiglu(*inner)


class _Merger(nn.Layer):
    """Merges neighbouring patches into tokens, and maps them to the decoder's hidden size."""

    def __init__(self, config: VisionEncoderConfig, outputs: int, ops: Ops) -> None:
        super().__init__()
        self._width = width = config.merged_size
        self.ln_q = RMSNorm(config.hidden_size, config.layer_norm_eps, ops)
        place(self, "mlp.0", Linear(width, width, True, ops))
        place(self, "mlp.2", Linear(width, outputs, True, ops))

    def forward(self, states: Tensor) -> Tensor:
        first, last = self.mlp.children()
        return last(functional.gelu(first(self.ln_q(states).reshape([-1, self._width]))))
