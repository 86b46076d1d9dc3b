"""The base classes of model families, which map a `transformers` model's files to our models.

Each family has a file in families/ and a line in `registry.FAMILIES`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from erniekit.models.config import ModelConfig, MoEConfig, MoEModelConfig
from erniekit.models.decoder import Decoder
from erniekit.models.model import Model
from erniekit.models.moe import MoEModel, MoENames
from erniekit.models.rope import SCALINGS, rope_options
from erniekit.models.tensor_refs import StackedTensorRef, TensorRef, WeightRef
from erniekit.ops.reference import Ops
from erniekit.utils.text import some_of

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
#: The same for the options in `vision_config`.
_IMPLEMENTED_IN_VISION = {
    "hidden_act": ("gelu_pytorch_tanh",),
    "attention_dropout": (0,),
    "num_channels": (3,),
    "in_channels": (3,),
}
_EXPERT_WEIGHT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")


class Family:
    """A family of dense decoders: how to read its config.json, build its model and map its weights.

    Wherever a method takes `hf_config`, that is what `with_defaults` returned.
    """

    #: The model's class in `transformers`.
    class_name: str
    #: That class's defaults, where they differ from those of `ModelConfig.from_hf`.
    defaults: Mapping[str, Any] = {}
    implemented: Mapping[str, tuple[Any, ...]] = _IMPLEMENTED
    #: Options that only training would use, and so only training refuses.
    training_only: tuple[str, ...] = ()

    def with_defaults(self, config_json: Mapping[str, Any]) -> dict[str, Any]:
        """Return the content of config.json without its nulls, on top of `defaults`."""
        return {**self.defaults, **_without_nulls(config_json)}

    def read_config(self, hf_config: Mapping[str, Any]) -> ModelConfig:
        return ModelConfig.from_hf(hf_config)

    def build(self, config: ModelConfig, ops: Ops) -> Model:
        """Build the model's layers. Loading gives them their values."""
        return Decoder(config, ops)

    def map_weights(self, config: ModelConfig, tensors: list[TensorRef]) -> Mapping[str, WeightRef]:
        """Return the files' tensors by the paths of the parameters that they fill."""
        return {tensor.name: tensor for tensor in tensors}

    def is_unused(self, name: str) -> bool:
        """Whether a stored tensor is one that we do not load, but other loaders expect."""
        return False

    def saved_as(self, path: str, ref: WeightRef) -> WeightRef:
        """Return where a tuned model's files hold a parameter that was loaded from `ref`."""
        return TensorRef(ref.parts[0].file, path, ref.hf_shape)

    def unsupported_options(self, hf_config: Mapping[str, Any]) -> Iterator[str]:
        """Describe each thing that config.json asks for and the model would not compute."""
        options = {**hf_config, **rope_options(hf_config)}
        for key, implemented in self.implemented.items():
            if key in options.keys() - self.training_only and options[key] not in implemented:
                yield f"{key}: {options[key]}"
        if options["rope_type"] not in SCALINGS:
            yield f"rope_scaling of type {options['rope_type']}"
        if set(hf_config.get("layer_types", ())) - {"full_attention"}:
            yield "layer_types other than full_attention (a sliding window)"
        for name in hf_config.get("architectures", ()):
            if not name.endswith("ForCausalLM"):
                yield f"architectures: {name}"


class MoEFamily(Family):
    """A family of MoE decoders. A subclass sets `dense`, and gives `read_moe_config`."""

    implemented = {
        key: values for key, values in Family.implemented.items() if "experts" not in key
    }
    #: The family that has the same decoder without experts.
    dense: Family
    names = MoENames()

    def read_moe_config(self, hf_config: Mapping[str, Any]) -> MoEConfig:
        raise NotImplementedError

    def read_config(self, hf_config: Mapping[str, Any]) -> ModelConfig:
        dense = self.dense.read_config(hf_config)
        return MoEModelConfig(**vars(dense), experts=self.read_moe_config(hf_config))

    def build(self, config: ModelConfig, ops: Ops) -> Model:
        assert isinstance(config, MoEModelConfig)
        return MoEModel(config, ops, self.names)

    def map_weights(self, config: ModelConfig, tensors: list[TensorRef]) -> Mapping[str, WeightRef]:
        """Also stack the experts that the files hold one by one."""
        assert isinstance(config, MoEModelConfig)
        refs: dict[str, WeightRef] = {}
        for path, ref in self.dense.map_weights(config, tensors).items():
            # `transformers` can also save its experts already stacked, without ".weight".
            refs[f"{path}.weight" if path.endswith("_proj") else path] = ref
        experts = range(config.experts.num_experts)
        matrix_shapes = {
            ("gate", "up"): (config.experts.intermediate_size, config.hidden_size),
            ("down",): (config.hidden_size, config.experts.intermediate_size),
        }
        for block in sorted({match[1] for match in map(_EXPERT_WEIGHT.fullmatch, refs) if match}):
            for kinds, (outputs, inputs) in matrix_shapes.items():
                paths = [f"{block}.{n}.{kind}_proj.weight" for n in experts for kind in kinds]
                parts = _pop_tensors(refs, paths, [outputs, inputs])
                shape = [len(experts), outputs * len(kinds), inputs]
                refs[f"{block}.{'_'.join(kinds)}_proj.weight"] = StackedTensorRef(parts, shape)
        return refs

    def saved_as(self, path: str, ref: WeightRef) -> WeightRef:
        """Keep the base model's names and layout."""
        return ref


class VisionFamily(Family):
    """A family of vision-language models. It also needs a line in `registry.PROCESSORS`."""

    implemented = {
        **{key: values for key, values in Family.implemented.items() if key != "vision_config"},
        "sliding_window": (),
    }
    #: The defaults of the vision encoder's class in `transformers`.
    vision_defaults: Mapping[str, Any] = {}

    def with_defaults(self, config_json: Mapping[str, Any]) -> dict[str, Any]:
        """Also lift the decoder's keys out of `text_config`, to the top level."""
        top = _without_nulls(config_json)
        hf_config = {**self.defaults, **top, **_without_nulls(top.get("text_config") or {})}
        if "tie_word_embeddings" in top:  # The top level's value wins.
            hf_config["tie_word_embeddings"] = top["tie_word_embeddings"]
        vision = {**self.vision_defaults, **_without_nulls(top.get("vision_config", {}))}
        return hf_config | {"vision_config": vision, "architectures": top.get("architectures", ())}

    def unsupported_options(self, hf_config: Mapping[str, Any]) -> Iterator[str]:
        others = [name for name in hf_config["architectures"] if name != self.class_name]
        yield from super().unsupported_options({**hf_config, "architectures": others})
        for key, implemented in _IMPLEMENTED_IN_VISION.items():
            if hf_config["vision_config"].get(key, implemented[0]) not in implemented:
                yield f"the vision encoder's {key}: {hf_config['vision_config'][key]}"

    def saved_as(self, path: str, ref: WeightRef) -> WeightRef:
        """Keep the base model's names and layout."""
        return ref


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _pop_tensors(refs: dict[str, WeightRef], paths: list[str], shape: list[int]) -> list[TensorRef]:
    """Remove `paths` from `refs`, and return their tensors. Each must be there, with `shape`."""
    if missing := [path for path in paths if path not in refs]:
        raise ValueError(f"lacks {some_of(missing)}")
    if mismatched := [path for path in paths if refs[path].hf_shape != shape]:
        raise ValueError(f"has the wrong shape for {some_of(mismatched)}")
    return [part for path in paths for part in refs.pop(path).parts]
