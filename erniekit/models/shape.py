"""What a model's config.json asks of the decoder. Imports no Paddle, so refusals come early."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from erniekit.errors import ConfigError
from erniekit.files import read_json

#: model_type -> its class in `transformers`, and that class's defaults where they are unusual.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {}),
    "qwen2": ("Qwen2ForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 128}),
    "ernie4_5": (
        "Ernie4_5ForCausalLM",
        {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": True},
    ),
}
#: Options that change what a model computes -> the values that we implement, besides null.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "attention_probs_dropout_prob": (0,),
    "hidden_dropout_prob": (0,),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
    "compression_ratio": (1,),
    "rope_interleaved": (False,),
    "rope_3d": (False,),
    "use_rmsnorm": (True,),
    "alibi": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "quantization_config": (),
    "moe_num_experts": (0,),
    "num_experts": (0,),
    "vision_config": (),
}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope: dict[str, Any]
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    #: The content of config.json, to be saved with the tuned weights.
    settings: dict[str, Any]
    #: PaddleNLP's LoRAModel reads this.
    tensor_parallel_degree: int = -1

    @classmethod
    def read(cls, folder: Path) -> "Architecture":
        path = folder / "config.json"
        settings = read_json(path)
        family = settings.get("model_type")
        if family not in _FAMILIES:
            raise ConfigError(
                f"{path}: the architecture {family!r} is not implemented. "
                f"Use a dense model of type {', '.join(_FAMILIES)}."
            )
        class_name, defaults = _FAMILIES[family]
        given = defaults | {key: value for key, value in settings.items() if value is not None}
        rope = {"rope_theta": given.get("rope_theta", 10000.0)}
        rope |= given.get("rope_scaling") or given.get("rope_parameters") or {}
        rope.setdefault("rope_type", rope.get("type", "default"))
        if unknown := list(_not_implemented(given, rope)):
            raise ConfigError(
                f"{path} asks for {', '.join(unknown)}, which is not implemented. "
                "Use another model, or turn the option off in a copy of the model's folder."
            )
        bias = given.get("use_bias" if family == "ernie4_5" else "attention_bias", False)
        try:
            return cls(
                model_type=family,
                vocab_size=given["vocab_size"],
                hidden_size=given["hidden_size"],
                intermediate_size=given["intermediate_size"],
                layers=given["num_hidden_layers"],
                heads=given["num_attention_heads"],
                kv_heads=given.get("num_key_value_heads", given["num_attention_heads"]),
                head_dim=given.get(
                    "head_dim", given["hidden_size"] // given["num_attention_heads"]
                ),
                norm_epsilon=given.get("rms_norm_eps", 1e-6),
                rope=rope,
                tied=given.get("tie_word_embeddings", False),
                qkv_bias=bias or family == "qwen2",
                output_bias=bias and family != "qwen2",
                mlp_bias=bias if family == "ernie4_5" else given.get("mlp_bias", False),
                settings=settings | {"architectures": [class_name]},
            )
        except KeyError as error:
            raise ConfigError(f"{path} lacks {error}. Restore the file.") from None

    @property
    def normalises_heads(self) -> bool:
        return self.model_type == "qwen3"

    def rope_pairs(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The channels that rotate together: neighbours in ERNIE, the two halves elsewhere."""
        pairs = np.arange(self.head_dim // 2)
        if self.model_type == "ernie4_5":
            return 2 * pairs, 2 * pairs + 1
        return pairs, pairs + len(pairs)

    def rope_frequencies(self) -> NDArray[np.float32]:
        rope = self.rope
        frequencies = rope["rope_theta"] ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        if rope["rope_type"] == "linear":
            frequencies /= rope["factor"]
        elif rope["rope_type"] == "llama3":
            # Waves that turn often within the original context stay; slow ones are stretched.
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            bounds = (rope["low_freq_factor"], rope["high_freq_factor"])
            frequencies *= np.interp(turns, bounds, (1 / rope["factor"], 1))
        return frequencies.astype(np.float32)


def _not_implemented(given: dict[str, Any], rope: dict[str, Any]) -> Iterator[str]:
    options = given | rope
    for key, implemented in _IMPLEMENTED.items():
        if key in options and options[key] not in implemented:
            yield f"{key}: {options[key]}"
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        yield f"rope_scaling of type {rope['rope_type']}"
    if set(given.get("layer_types", ())) - {"full_attention"}:
        yield "layer_types other than full_attention (a sliding window)"
    if given["model_type"] == "llama" and "sliding_window" in given:
        yield "sliding_window"
    for name in given.get("architectures", ()):
        if not name.endswith("ForCausalLM"):
            yield f"architectures: {name}"
