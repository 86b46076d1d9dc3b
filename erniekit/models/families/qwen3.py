"""Dense Qwen3."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.family import Family
from erniekit.models.shape import Shape


class Qwen3(Family):
    class_name = "Qwen3ForCausalLM"
    defaults = {"head_dim": 128}

    def shape(self, given: Mapping[str, Any]) -> Shape:
        bias, mlp_bias = (given.get(key, False) for key in ("attention_bias", "mlp_bias"))
        return Shape.read(
            given, qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias, normalises_heads=True
        )
