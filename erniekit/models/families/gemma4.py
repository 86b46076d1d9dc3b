"""Gemma 4's text models: dense, with per-layer embeddings, or with experts."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from erniekit.models import gemma4_decoder as parts
from erniekit.models.config import SANDWICH_NORMS, ModelConfig
from erniekit.models.family import FULL, SLIDING, Family, implementing, layer_type
from erniekit.models.mlp import MLPConfig
from erniekit.models.model import Model
from erniekit.models.rope import Rope, rope_options
from erniekit.ops.reference import Ops

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
#: What `per_layer_config` may set for a layer.
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}
_KV_WEIGHT = re.compile(r"\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


class Gemma4(Family):
    """Plain norms, scores that are not scaled, and wider heads in the layers of full attention."""

    class_name = "Gemma4ForCausalLM"
    defaults = {
        **{"num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512},
        **{"attention_bias": False, "attention_k_eq_v": False, "num_kv_shared_layers": 0},
        **{"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256},
        **{"sliding_window": 512, "rope_parameters": _ROPES, "tie_word_embeddings": True},
    }
    implemented = implementing(
        "hidden_act",  # Only `hidden_activation` counts.
        *("final_logit_softcapping", "partial_rotary_factor", "num_experts"),
        hidden_activation=("gelu_pytorch_tanh",),
        use_bidirectional_attention=("vision",),  # Text stays causal under that.
    )
    layer_types = (FULL, SLIDING)
    norms = SANDWICH_NORMS

    def read_config(self, hf_config: Mapping[str, Any]) -> ModelConfig:
        return parts.Gemma4Config.from_hf(
            hf_config,
            self.read_layers(hf_config),
            embedding_multiplier=math.sqrt(hf_config["hidden_size"]),
            rounds_embedding_multiplier=True,
            logit_softcap=hf_config.get("final_logit_softcapping"),
            per_layer_vocab_size=hf_config["vocab_size_per_layer_input"],
            per_layer_input_size=hf_config["hidden_size_per_layer_input"],
        )

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> parts.Gemma4AttentionConfig:
        kind, source = _layer_type(hf_config, number), _kv_source(hf_config, number)
        sizes = _head_sizes(hf_config, number)
        if source is not None and _head_sizes(hf_config, source) != sizes:
            raise ValueError(f"its layers {source} and {number} share keys, but not their sizes")
        rope = Rope.from_hf(hf_config, sizes["head_dim"], layer_type=kind)
        return parts.Gemma4AttentionConfig.from_hf(
            {**hf_config, **sizes},
            rope=rope,
            window=hf_config["sliding_window"] if kind == SLIDING else None,
            qkv_bias=hf_config["attention_bias"],
            o_proj_bias=hf_config["attention_bias"],
            qk_norm=True,
            score_multiplier=math.sqrt(sizes["head_dim"]),
            kv_source=source,
            keys_are_values=hf_config["attention_k_eq_v"] and kind == FULL,
        )

    def read_feed_forward(
        self, hf_config: Mapping[str, Any], number: int
    ) -> parts.Gemma4FeedForwardConfig:
        width, moe = hf_config["intermediate_size"], None
        if hf_config.get("use_double_wide_mlp") and _kv_source(hf_config, number) is not None:
            width *= 2
        if hf_config.get("enable_moe_block"):
            moe = parts.GeGLUMoEConfig(
                num_experts=hf_config["num_experts"],
                top_k=hf_config["top_k_experts"],
                intermediate_size=hf_config["moe_intermediate_size"],
            )
        return parts.Gemma4FeedForwardConfig(
            mlp=MLPConfig(intermediate_size=width, activation="gelu"),
            moe=moe,
            per_layer_input_size=hf_config["hidden_size_per_layer_input"],
        )

    def build(self, config: ModelConfig, ops: Ops) -> Model:
        assert isinstance(config, parts.Gemma4Config)
        return parts.Gemma4Decoder(config, ops, self.decoder_path)

    def is_unused(self, config: ModelConfig, name: str) -> bool:
        """Files may have the weights of keys and values for a layer that shares another's."""
        match = _KV_WEIGHT.search(name)
        if not match or int(match[1]) >= config.num_hidden_layers:
            return False
        mixer = config.layers[int(match[1])].mixer
        return isinstance(mixer, parts.Gemma4AttentionConfig) and mixer.kv_source is not None

    def unsupported_options(self, hf_config: Mapping[str, Any]) -> Iterator[str]:
        yield from super().unsupported_options(hf_config)
        keys = {key for own in hf_config.get("per_layer_config", {}).values() for key in own}
        yield from (f"{key} in per_layer_config" for key in sorted(keys - _PER_LAYER_KEYS))
        for kind in self.layer_types:
            rope = rope_options(hf_config, kind)
            if rope.get("partial_rotary_factor", 1) != 1 and rope["rope_type"] != "proportional":
                yield f"partial_rotary_factor with RoPE of type {rope['rope_type']}"


def _layer_type(hf_config: Mapping[str, Any], number: int) -> str:
    """`transformers` gives the last layer full attention, whatever `layer_types` says."""
    kind = layer_type(hf_config, number, 6)
    return FULL if number == hf_config["num_hidden_layers"] - 1 else kind


def _kv_source(hf_config: Mapping[str, Any], number: int) -> int | None:
    """Return the last layer of this one's type that has keys and values, if this one has none."""
    unshared = hf_config["num_hidden_layers"] - hf_config["num_kv_shared_layers"]
    if number < unshared:
        return None
    kind = _layer_type(hf_config, number)
    sources = [n for n in range(unshared) if _layer_type(hf_config, n) == kind]
    if not sources:
        raise ValueError(f"its num_kv_shared_layers leaves no keys for layers of {kind}")
    return sources[-1]


def _head_sizes(hf_config: Mapping[str, Any], number: int) -> dict[str, int]:
    """Return a layer's `_PER_LAYER_KEYS`, whichever release of `transformers` wrote them."""
    sizes = {key: hf_config[key] for key in _PER_LAYER_KEYS}
    if "per_layer_config" in hf_config:
        by_layer = {int(key): own for key, own in hf_config["per_layer_config"].items()}
        return sizes | by_layer.get(number, {})
    if _layer_type(hf_config, number) == FULL:
        sizes["head_dim"] = hf_config["global_head_dim"]
        if hf_config["attention_k_eq_v"] and "num_global_key_value_heads" in hf_config:
            sizes["num_key_value_heads"] = hf_config["num_global_key_value_heads"]
    return sizes
