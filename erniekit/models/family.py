"""What a model family is. Each has a file in families/, and a line in registry.py."""

from collections.abc import Iterator, Mapping
from typing import Any

from erniekit.models.decoder import Decoder
from erniekit.models.model import Model
from erniekit.models.rotary import SCALINGS, rope_options
from erniekit.models.shape import Shape
from erniekit.models.store.stored import Source, Stored
from erniekit.ops.reference import Ops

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


class Family:
    """`given` is the content of config.json, over `defaults` and without its nulls."""

    #: Its class in `transformers`.
    class_name: str
    #: That class's defaults, where they are not the ones of `Shape.read`.
    defaults: Mapping[str, Any] = {}
    implemented: Mapping[str, tuple[Any, ...]] = _IMPLEMENTED
    #: Options that only training would use, and that only training so refuses.
    training_only: tuple[str, ...] = ()

    def given(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **without_nulls(settings)}

    def shape(self, given: Mapping[str, Any]) -> Shape:
        return Shape.read(given)

    def build(self, shape: Shape, ops: Ops) -> Model:
        return Decoder(shape, ops)

    def parameters(self, shape: Shape, tensors: list[Stored]) -> Mapping[str, Source]:
        """The files' tensors, by the paths of the parameters that they fill."""
        return {tensor.name: tensor for tensor in tensors}

    def is_unused(self, name: str) -> bool:
        """Whether a stored tensor is one that the model does not need, and other loaders expect."""
        return False

    def saved_as(self, path: str, source: Source) -> Source:
        """Where a tuned model's files hold a parameter."""
        return Stored(source.parts[0].file, path, source.upright_shape)

    def not_implemented(self, given: Mapping[str, Any]) -> Iterator[str]:
        """What config.json asks for that the model would not compute."""
        options = {**given, **rope_options(given)}
        for key, implemented in self.implemented.items():
            if key in options.keys() - self.training_only and options[key] not in implemented:
                yield f"{key}: {options[key]}"
        if options["rope_type"] not in SCALINGS:
            yield f"rope_scaling of type {options['rope_type']}"
        if set(given.get("layer_types", ())) - {"full_attention"}:
            yield "layer_types other than full_attention (a sliding window)"
        for name in given.get("architectures", ()):
            if not name.endswith("ForCausalLM"):
                yield f"architectures: {name}"


def without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
