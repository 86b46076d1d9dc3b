"""Qwen2 and Qwen2.5."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.attention import AttentionConfig
from erniekit.models.families.llama import Llama
from erniekit.models.family import implementing


class Qwen2(Llama):
    """Qwen2: Llama with a bias on the query, key and value projections."""

    class_name = "Qwen2ForCausalLM"
    implemented = implementing()  # Its `sliding_window` counts only with `use_sliding_window`.

    def read_mixer(self, hf_config: Mapping[str, Any], number: int) -> AttentionConfig:
        return AttentionConfig.from_hf(hf_config, qkv_bias=True)
