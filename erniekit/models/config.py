"""The sizes and switches of a model: a dense decoder, its MoE layers and its vision encoder."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from erniekit.models.rope import Rope

# WAS-MODULE-DOC The sizes and switches of a dense decoder.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Stored runs compare these by name, so a field is never renamed."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope: Rope
    tie_word_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    #: Whether each head's queries and keys are normalised.
    normalises_heads: bool = False
    #: Factors on the embeddings, on attention's scores besides 1/sqrt(head_dim), on what a layer
    #: adds to its input, and on the logits.
    embedding_factor: float = 1.0
    score_factor: float = 1.0
    residual_factor: float = 1.0
    logit_factor: float = 1.0

    @classmethod
    def read(
        cls, given: Mapping[str, Any], *, rope_interleaved: bool = False, **switches: Any
    ) -> "ModelConfig":
        """The sizes under their usual names in config.json, with a family's own switches."""
        heads = given["num_attention_heads"]
        return cls(
            vocab_size=given["vocab_size"],
            hidden_size=given["hidden_size"],
            intermediate_size=given["intermediate_size"],
            num_hidden_layers=given["num_hidden_layers"],
            num_attention_heads=heads,
            num_key_value_heads=given.get("num_key_value_heads", heads),
            head_dim=given.get("head_dim", given["hidden_size"] // heads),
            rms_norm_eps=given.get("rms_norm_eps", 1e-6),
            rope=Rope.read(given, interleaved=rope_interleaved),
            tie_word_embeddings=given.get("tie_word_embeddings", False),
            **switches,
        )

    def rope_axes(self) -> tuple[int, ...]:
        """Where a token has three positions, the one that each channel of a head takes."""
        return ()

    def described(self) -> dict[str, Any]:
        """All that decides what the model computes from its weights, as flat JSON values."""
        fields = dataclasses.asdict(self)
        fields |= fields.pop("rope")
        return {key: list(v) if isinstance(v, tuple) else v for key, v in fields.items()}


# WAS-MODULE-DOC The sizes and switches of a mixture of experts.


MOST_EXPERTS = 1 << 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEConfig:
    count: int
    #: How many of them each token is given to.
    chosen: int
    width: int
    #: The numbers of the layers that have them. The others are dense.
    layers: tuple[int, ...]
    #: Of the one MLP that every token passes through besides.
    shared_width: int = 0
    #: Whether a token's shares are divided by their sum, and the least that this counts as.
    normalises: bool = True
    least_sum: float = 0.0
    #: Whether a frozen bias on the probabilities has a say in the choice.
    has_correction: bool = False
    #: Whether that bias counts as 0, so that the files need not have it.
    ignores_correction: bool = False
    #: Whether the router stays in float32 in a model of half precision.
    has_exact_router: bool = False

    def __post_init__(self) -> None:
        sizes = self.chosen, self.count, self.width
        if not all(isinstance(size, int) for size in sizes) or self.width < 1:
            raise ValueError(f"its experts' sizes are {sizes}")
        if not 1 <= self.chosen <= self.count <= MOST_EXPERTS:
            raise ValueError(f"it chooses {self.chosen} of {self.count} experts")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEModelConfig(ModelConfig):
    experts: MoEConfig

    @classmethod
    def of(cls, dense: ModelConfig, experts: MoEConfig) -> "MoEModelConfig":
        return cls(**vars(dense), experts=experts)

    def described(self) -> dict[str, Any]:
        fields = super().described()
        experts = fields.pop("experts") | {"layers": list(self.experts.layers)}
        return fields | {f"experts' {name}": value for name, value in experts.items()}


# WAS-MODULE-DOC The sizes and switches of a vision model.


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionEncoderConfig:
    width: int
    inner_width: int
    layers: int
    heads: int
    epsilon: float
    patch: int
    #: The side of the table of positions, in patches.
    table_side: int
    #: This many patches along each side become one token.
    merge: int
    #: How that table is fitted to a grid: not at all, or by the `centres` or `corners` of both.
    fitting: str | None = None
    #: Of the RoPE over rows and columns, if there is one.
    rope_theta: float | None = None
    #: An image is given as this many equal frames, where the kernel has an axis for time.
    frames: int | None = None
    #: The layers whose outputs also go to the decoder, one after each of its first layers.
    taps: tuple[int, ...] = ()

    @classmethod
    def read(cls, given: Mapping[str, Any], **own: Any) -> "VisionEncoderConfig":
        """From a `vision_config` with SigLIP's names."""
        return cls(
            width=given["hidden_size"],
            inner_width=given["intermediate_size"],
            layers=given["num_hidden_layers"],
            heads=given["num_attention_heads"],
            epsilon=given.get("layer_norm_eps", 1e-6),
            patch=given["patch_size"],
            **own,
        )

    @property
    def cell_width(self) -> int:
        return self.width * self.merge**2


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionModelConfig(ModelConfig):
    tower: VisionEncoderConfig
    #: For each of RoPE's frequencies, 0 for time, 1 for the row or 2 for the column.
    frequency_axes: tuple[int, ...] = ()

    @classmethod
    def of(
        cls, decoder: ModelConfig, tower: VisionEncoderConfig, axes: tuple[int, ...] = ()
    ) -> "VisionModelConfig":
        return cls(**vars(decoder), tower=tower, frequency_axes=axes)

    def rope_axes(self) -> tuple[int, ...]:
        return self.frequency_axes * 2

    def described(self) -> dict[str, Any]:
        fields = super().described()
        tower = fields.pop("tower") | {"taps": list(self.tower.taps)}
        return fields | {f"tower {name}": value for name, value in tower.items()}
