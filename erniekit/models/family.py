"""The base classes of model families. Each family has a file in families/ and a registry line."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from erniekit.models.config import ModelConfig, MoEConfig, MoEModelConfig
from erniekit.models.decoder import Decoder
from erniekit.models.model import Model
from erniekit.models.moe import MoEModel, MoENames
from erniekit.models.rope import SCALINGS, rope_options
from erniekit.models.tensor_refs import Source, StackedTensorRef, TensorRef
from erniekit.ops.reference import Ops
from erniekit.utils.text import some_of

# WAS-MODULE-DOC What a model family is. Each has a file in families/, and a line in registry.py.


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
    #: That class's defaults, where they are not the ones of `ModelConfig.read`.
    defaults: Mapping[str, Any] = {}
    implemented: Mapping[str, tuple[Any, ...]] = _IMPLEMENTED
    #: Options that only training would use, and that only training so refuses.
    training_only: tuple[str, ...] = ()

    def given(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **without_nulls(settings)}

    def shape(self, given: Mapping[str, Any]) -> ModelConfig:
        return ModelConfig.read(given)

    def build(self, shape: ModelConfig, ops: Ops) -> Model:
        return Decoder(shape, ops)

    def parameters(self, shape: ModelConfig, tensors: list[TensorRef]) -> Mapping[str, Source]:
        """The files' tensors, by the paths of the parameters that they fill."""
        return {tensor.name: tensor for tensor in tensors}

    def is_unused(self, name: str) -> bool:
        """Whether a stored tensor is one that the model does not need, and other loaders expect."""
        return False

    def saved_as(self, path: str, source: Source) -> Source:
        """Where a tuned model's files hold a parameter."""
        return TensorRef(source.parts[0].file, path, source.upright_shape)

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


_OF_AN_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")


class MoEFamily(Family):
    """What a family with a mixture of experts is."""

    implemented = {
        key: values for key, values in Family.implemented.items() if "experts" not in key
    }
    #: The family that it is, but for the experts.
    dense: Family
    names = MoENames()

    def experts(self, given: Mapping[str, Any]) -> MoEConfig:
        raise NotImplementedError

    def shape(self, given: Mapping[str, Any]) -> ModelConfig:
        return MoEModelConfig.of(self.dense.shape(given), self.experts(given))

    def build(self, shape: ModelConfig, ops: Ops) -> Model:
        assert isinstance(shape, MoEModelConfig)
        return MoEModel(shape, ops, self.names)

    def parameters(self, shape: ModelConfig, tensors: list[TensorRef]) -> Mapping[str, Source]:
        """Stacks the experts that the files hold one by one."""
        assert isinstance(shape, MoEModelConfig)
        # `transformers` can also save its stacks as it holds them.
        stored = self.dense.parameters(shape, tensors).items()
        sources = {path + ".weight" * path.endswith("_proj"): own for path, own in stored}
        for block in sorted({found[1] for found in map(_OF_AN_EXPERT.fullmatch, sources) if found}):
            for kinds, (height, width) in {
                ("gate", "up"): (shape.experts.width, shape.hidden_size),
                ("down",): (shape.hidden_size, shape.experts.width),
            }.items():
                numbers = range(shape.experts.count)
                paths = [f"{block}.{n}.{kind}_proj.weight" for n in numbers for kind in kinds]
                parts = _taken(sources, paths, [height, width])
                whole = [len(numbers), height * len(kinds), width]
                sources[f"{block}.{'_'.join(kinds)}_proj.weight"] = StackedTensorRef(parts, whole)
        return sources

    def saved_as(self, path: str, source: Source) -> Source:
        return source


def _taken(sources: dict[str, Source], paths: list[str], shape: list[int]) -> list[TensorRef]:
    if lacking := [path for path in paths if path not in sources]:
        raise ValueError(f"lacks {some_of(lacking)}")
    if misfits := [path for path in paths if sources[path].upright_shape != shape]:
        raise ValueError(f"has the wrong shape for {some_of(misfits)}")
    return [part for path in paths for part in sources.pop(path).parts]


# WAS-MODULE-DOC What a family that takes images is. It has a line in registry.py's PROCESSORS
# too.


_OF_THE_TOWER = {
    "hidden_act": ("gelu_pytorch_tanh",),
    "attention_dropout": (0,),
    "num_channels": (3,),
    "in_channels": (3,),
}


class VisionFamily(Family):
    """`given` has the decoder's keys at its top, wherever config.json has them."""

    implemented = {
        **{key: values for key, values in Family.implemented.items() if key != "vision_config"},
        "sliding_window": (),
    }
    #: Those of the tower's class in `transformers`.
    tower_defaults: Mapping[str, Any] = {}

    def given(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        top, decoder = without_nulls(settings), without_nulls(settings.get("text_config") or {})
        tower = {**self.tower_defaults, **without_nulls(top.get("vision_config", {}))}
        of_the_whole = {key: top[key] for key in ("tie_word_embeddings",) if key in top}
        own = {"vision_config": tower, "architectures": top.get("architectures", ())}
        return {**self.defaults, **top, **decoder, **of_the_whole, **own}

    def not_implemented(self, given: Mapping[str, Any]) -> Iterator[str]:
        others = [name for name in given["architectures"] if name != self.class_name]
        yield from super().not_implemented({**given, "architectures": others})
        for key, implemented in _OF_THE_TOWER.items():
            if given["vision_config"].get(key, implemented[0]) not in implemented:
                yield f"the tower's {key}: {given['vision_config'][key]}"

    def saved_as(self, path: str, source: Source) -> Source:
        return source


def vision_rope_theta(tower: Mapping[str, Any]) -> float:
    return float(rope_options(tower)["rope_theta"])
