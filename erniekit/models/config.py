"""The hyperparameters of a model: a dense decoder, its MoE layers and its vision encoder.

Checkpoints and erniekit.json record them, to notice that a base model has changed. Each field names
its key there with `_stored_as`. A field may be renamed, but never its key: a key that only one side
has is not compared.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from erniekit.models.rope import Rope

MAX_EXPERTS = 1 << 16


def _stored_as(key: str, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field and its stored key. For a nested config, `key` prefixes that one's keys."""
    return dataclasses.field(default=default, metadata={"key": key})


def stored_values(config: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten a config into JSON values by stored key, with those of nested configs last."""
    values: dict[str, Any] = {}
    nested: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        key, value = prefix + field.metadata["key"], getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            nested |= stored_values(value, prefix=key)
        else:
            values[key] = list(value) if isinstance(value, tuple) else value
    return values | nested


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The hyperparameters of a dense, Llama-like decoder."""

    vocab_size: int = _stored_as("vocab_size")
    hidden_size: int = _stored_as("hidden_size")
    intermediate_size: int = _stored_as("intermediate_size")
    num_hidden_layers: int = _stored_as("num_hidden_layers")
    num_attention_heads: int = _stored_as("num_attention_heads")
    num_key_value_heads: int = _stored_as("num_key_value_heads")
    head_dim: int = _stored_as("head_dim")
    rms_norm_eps: float = _stored_as("rms_norm_eps")
    rope: Rope = _stored_as("")
    tie_word_embeddings: bool = _stored_as("tie_word_embeddings")
    qkv_bias: bool = _stored_as("qkv_bias", False)
    o_proj_bias: bool = _stored_as("output_bias", False)
    mlp_bias: bool = _stored_as("mlp_bias", False)
    #: Whether each head's queries and keys go through an RMSNorm, as in Qwen3.
    qk_norm: bool = _stored_as("normalises_heads", False)
    #: Granite's multipliers: on the embeddings, on the attention scores besides 1/sqrt(head_dim),
    #: on each residual branch, and on the logits.
    embedding_multiplier: float = _stored_as("embedding_factor", 1.0)
    attention_score_multiplier: float = _stored_as("score_factor", 1.0)
    residual_multiplier: float = _stored_as("residual_factor", 1.0)
    logit_multiplier: float = _stored_as("logit_factor", 1.0)

    @classmethod
    def from_hf(
        cls, hf_config: Mapping[str, Any], *, rope_interleaved: bool = False, **fields: Any
    ) -> "ModelConfig":
        """Read the standard keys of config.json. `fields` are those that depend on the family."""
        heads = hf_config["num_attention_heads"]
        return cls(
            vocab_size=hf_config["vocab_size"],
            hidden_size=hf_config["hidden_size"],
            intermediate_size=hf_config["intermediate_size"],
            num_hidden_layers=hf_config["num_hidden_layers"],
            num_attention_heads=heads,
            num_key_value_heads=hf_config.get("num_key_value_heads", heads),
            head_dim=hf_config.get("head_dim", hf_config["hidden_size"] // heads),
            rms_norm_eps=hf_config.get("rms_norm_eps", 1e-6),
            rope=Rope.from_hf(hf_config, interleaved=rope_interleaved),
            tie_word_embeddings=hf_config.get("tie_word_embeddings", False),
            **fields,
        )

    def rope_axes(self) -> tuple[int, ...]:
        """Return the M-RoPE axis of each channel of a head, or nothing for plain RoPE."""
        return ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """The hyperparameters that a model's MoE layers share."""

    #: The number of routed experts in a layer.
    num_experts: int = _stored_as("count")
    #: How many of them each token is routed to (top-k).
    top_k: int = _stored_as("chosen")
    #: The intermediate size of one expert.
    intermediate_size: int = _stored_as("width")
    #: The indices of the decoder layers that are MoE. The others are dense.
    layer_indices: tuple[int, ...] = _stored_as("layers")
    #: The intermediate size of the shared expert, which every token passes through. 0 for none.
    shared_expert_intermediate_size: int = _stored_as("shared_width", 0)
    #: Whether a token's routing weights are divided by their sum, and the floor of that sum.
    norm_topk_prob: bool = _stored_as("normalises", True)
    norm_min: float = _stored_as("least_sum", 0.0)
    #: Whether a frozen correction bias is added to the probabilities to choose the top k.
    has_correction_bias: bool = _stored_as("has_correction", False)
    #: Whether that bias counts as 0, so that the files need not have it.
    ignores_correction_bias: bool = _stored_as("ignores_correction", False)
    #: Whether the router stays in float32 in a half-precision model.
    has_float32_router: bool = _stored_as("has_exact_router", False)

    def __post_init__(self) -> None:
        sizes = self.top_k, self.num_experts, self.intermediate_size
        if not all(isinstance(size, int) for size in sizes) or self.intermediate_size < 1:
            raise ValueError(f"its experts' sizes are {sizes}")
        if not 1 <= self.top_k <= self.num_experts <= MAX_EXPERTS:
            raise ValueError(f"it chooses {self.top_k} of {self.num_experts} experts")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEModelConfig(ModelConfig):
    """The hyperparameters of a decoder with MoE layers."""

    experts: MoEConfig = _stored_as("experts' ")


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionEncoderConfig:
    """The hyperparameters of a vision transformer."""

    hidden_size: int = _stored_as("width")
    intermediate_size: int = _stored_as("inner_width")
    num_hidden_layers: int = _stored_as("layers")
    num_attention_heads: int = _stored_as("heads")
    layer_norm_eps: float = _stored_as("epsilon")
    patch_size: int = _stored_as("patch")
    #: The side of the square table of position embeddings, in patches.
    position_table_side: int = _stored_as("table_side")
    #: This many patches along each side are merged into one token.
    spatial_merge_size: int = _stored_as("merge")
    #: How that table is interpolated to an image's grid: not at all, or with the `centres` or the
    #: `corners` of both aligned.
    interpolation: str | None = _stored_as("fitting", None)
    #: The base of the 2D RoPE over rows and columns, if there is one.
    rope_theta: float | None = _stored_as("rope_theta", None)
    #: If the patch kernel has a time axis, an image is repeated as this many frames.
    temporal_patch_size: int | None = _stored_as("frames", None)
    #: DeepStack: the layers whose outputs go to the decoder too, after each of its first layers.
    deepstack_layers: tuple[int, ...] = _stored_as("taps", ())

    @classmethod
    def from_hf(cls, hf_vision: Mapping[str, Any], **fields: Any) -> "VisionEncoderConfig":
        """Read a `vision_config` with SigLIP's keys. `fields` are those that vary by family."""
        return cls(
            hidden_size=hf_vision["hidden_size"],
            intermediate_size=hf_vision["intermediate_size"],
            num_hidden_layers=hf_vision["num_hidden_layers"],
            num_attention_heads=hf_vision["num_attention_heads"],
            layer_norm_eps=hf_vision.get("layer_norm_eps", 1e-6),
            patch_size=hf_vision["patch_size"],
            **fields,
        )

    @property
    def merged_size(self) -> int:
        """The size of one token's merged patches, which is the projector's input."""
        return self.hidden_size * self.spatial_merge_size**2


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionModelConfig(ModelConfig):
    """The hyperparameters of a vision-language model: its decoder's and its vision encoder's."""

    vision_config: VisionEncoderConfig = _stored_as("tower ")
    #: M-RoPE: for each frequency, 0 for time, 1 for the row or 2 for the column.
    mrope_axes: tuple[int, ...] = _stored_as("frequency_axes", ())

    @classmethod
    def from_parts(
        cls, decoder: ModelConfig, vision: VisionEncoderConfig, mrope_axes: tuple[int, ...] = ()
    ) -> "VisionModelConfig":
        return cls(**vars(decoder), vision_config=vision, mrope_axes=mrope_axes)

    def rope_axes(self) -> tuple[int, ...]:
        return self.mrope_axes * 2
