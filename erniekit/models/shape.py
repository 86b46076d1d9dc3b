"""The sizes and switches of a dense decoder."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from erniekit.models.rotary import Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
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
    ) -> "Shape":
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
