"""ERNIE 4.5's mixtures of experts, in the layouts of their `-PT` and `-Paddle` repositories."""

from collections.abc import Mapping
from typing import Any

from erniekit.models.families.ernie4_5 import Ernie45
from erniekit.models.mixture.family import MixtureFamily
from erniekit.models.mixture.shape import ExpertShape
from erniekit.models.shape import Shape
from erniekit.models.store.stored import Source, Stored


class Ernie45Moe(MixtureFamily):
    class_name = "Ernie4_5_MoeForCausalLM"
    dense = Ernie45()
    defaults = {
        **{key: value for key, value in Ernie45.defaults.items() if key != "head_dim"},
        "moe_num_experts": 64,
        "moe_k": 6,
        "moe_intermediate_size": 1536,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": -1,
        "moe_layer_interval": 1,
        "moe_norm_min": 1e-12,
        "moe_use_aux_free": True,
    }
    implemented = {
        **MixtureFamily.implemented,
        "use_bias": (False,),
        "moe_gate_act": ("softmax",),
        "moe_group_experts": (False,),
        "moe_norm_gate_logits": (True,),
        "moe_use_token_type_bias": (False,),
    }

    def experts(self, given: Mapping[str, Any]) -> ExpertShape:
        first, last = given["moe_layer_start_index"], given["moe_layer_end_index"]
        numbers = range(given["num_hidden_layers"])[first : None if last == -1 else last + 1]
        return ExpertShape(
            count=given["moe_num_experts"],
            chosen=given["moe_k"],
            width=given["moe_intermediate_size"],
            layers=tuple(n for n in numbers if (n + 1) % given["moe_layer_interval"] == 0),
            shared_width=given["moe_intermediate_size"] * given["moe_num_shared_experts"],
            least_sum=given["moe_norm_min"],
            has_correction=True,
            ignores_correction=not given["moe_use_aux_free"],
            has_exact_router=True,
        )

    def parameters(self, shape: Shape, tensors: list[Stored]) -> Mapping[str, Source]:
        sources = super().parameters(shape, tensors).items()
        return {
            path.replace("mlp.moe_statics", "mlp.gate.moe_statics"): own for path, own in sources
        }

    def is_unused(self, name: str) -> bool:
        """The layer that predicts a second token, for speculative decoding."""
        return ".mtp_" in f".{name}"
