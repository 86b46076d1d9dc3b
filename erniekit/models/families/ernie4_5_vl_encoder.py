"""The vision encoder of ERNIE-4.5-VL and its projector, which it calls a resampler."""

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.models import vision_encoder as vit
from erniekit.models.config import ModelConfig, VisionEncoderConfig
from erniekit.models.layers import Linear, RMSNorm, place
from erniekit.ops.reference import Ops

_NAMES = vit.LayerNames(("norm1", "norm2"), ("attn.qkv",), "attn.proj")


class VisionTower(nn.Layer):
    """A vision transformer at native resolution, whose only positions are those of its 2D RoPE."""

    def __init__(self, config: VisionEncoderConfig, ops: Ops) -> None:
        super().__init__()
        pixels = 3 * config.patch_size**2
        place(self, "patch_embed.proj", Linear(pixels, config.hidden_size, False, ops))
        self.blocks = nn.LayerList(
            [_Block(config, ops, _NAMES) for _ in range(config.num_hidden_layers)]
        )
        self.ln = vit.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, patches: vit.Patches, gradient_checkpointing: bool) -> Tensor:
        hidden = self.patch_embed.proj(patches.pixels.astype(self.ln.weight.dtype))
        for block in self.blocks:
            hidden = block(hidden, patches, gradient_checkpointing)
        return self.ln(hidden)


class _Block(vit.VisionEncoderLayer):
    """A layer whose MLP has CLIP's "quick GELU"."""

    def _activate(self, *inner: Tensor) -> Tensor:
        [hidden] = inner
        # That is x sigmoid(1.702 x). XPU has no kernel that divides by a number.
        return functional.silu(hidden * 1.702) * (1 / 1.702)


class Resampler(nn.Layer):
    """Merges neighbouring patches, and then two frames, into a token of the decoder."""

    def __init__(self, config: ModelConfig, vision: VisionEncoderConfig, ops: Ops) -> None:
        super().__init__()
        self._width = width = vision.merged_size
        self.spatial_linear = _MergingMLP(width, vision, ops)
        self.temporal_linear = _MergingMLP(2 * width, vision, ops)
        self.mlp = Linear(width, config.hidden_size, True, ops)
        self.after_norm = RMSNorm(config.hidden_size, config.rms_norm_eps, ops)

    def forward(self, states: Tensor) -> Tensor:
        merged = self.spatial_linear(states.reshape([-1, self._width]))
        still = paddle.concat([merged, merged], 1)  # An image is both frames.
        return self.after_norm(self.mlp(self.temporal_linear(still)))


class _MergingMLP(nn.Layer):
    """Two linear layers around an exact GELU, and a LayerNorm."""

    def __init__(self, inputs: int, vision: VisionEncoderConfig, ops: Ops) -> None:
        super().__init__()
        self.fc1 = Linear(inputs, vision.merged_size, True, ops)
        self.fc2 = Linear(vision.merged_size, vision.merged_size, True, ops)
        self.ln = vit.LayerNorm(vision.merged_size, vision.layer_norm_eps)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.ln(self.fc2(functional.gelu(self.fc1(hidden))))
