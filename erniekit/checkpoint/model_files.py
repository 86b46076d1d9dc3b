"""A model's files in Hugging Face layout: its family and config at once, its weights on demand."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from erniekit import hub, registry
from erniekit.checkpoint.side_files import is_genuine_file
from erniekit.errors import ConfigError
from erniekit.models.config import ScoreHeadConfig
from erniekit.models.family import Family
from erniekit.models.heads import LM_WEIGHT, SCORE_WEIGHT
from erniekit.models.safetensors_io import stored_shapes
from erniekit.models.tensor_refs import (
    NewTensorRef,
    ResizedTensorRef,
    TensorRef,
    WeightRef,
    is_paddle_layout,
)
from erniekit.models.trainable import EmbeddingSpec
from erniekit.utils.files import read_json

_HEAD = LM_WEIGHT
_LABEL_COUNT_KEYS = ("num_labels", "_num_labels")


class ModelFiles:
    """The config.json and weights of a model in a folder or on a hub, each read at most once."""

    def __init__(self, name: str) -> None:
        """Read config.json, and refuse an unsupported model before any weight is downloaded."""
        self.name = name
        path = hub.config_folder(name) / "config.json"
        config_json = read_json(path)
        model_type = config_json.get("model_type")
        if str(model_type) not in registry.FAMILIES:
            raise ConfigError(
                f"{path}: the architecture {model_type!r} is not implemented. "
                f"Use a model of type {', '.join(registry.FAMILIES)}."
            )
        self.family: Family = registry.load(registry.FAMILIES[model_type])()
        head, class_name = None, self.family.class_name
        try:
            unknown: list[str] = []
            if hub.is_sequence_classifier(config_json):
                head = ScoreHeadConfig.from_hf(config_json)
                unknown += _unsupported_head_options(config_json, head)
                class_name = self.family.classifier_class_name
                del config_json["architectures"]  # A family knows only its language model's.
            hf_config = self.family.with_defaults(config_json)
            unknown += self.family.unsupported_options(hf_config)
            if unknown:
                remedy = "Use another model, or turn the option off in a copy of its folder."
                if any(option.startswith("quantization_config") for option in unknown):
                    remedy = "Use the model's unquantised weights, with compute_type=nf4 or wint8."
                raise ConfigError(
                    f"{path} asks for {', '.join(unknown)}, which is not implemented. {remedy}"
                )
            self.config = self.family.read_config(hf_config)
            if head:
                self.config = self.config.with_score_head(head)
            positions = float(hf_config.get("max_position_embeddings", "inf"))
        except ConfigError:
            raise
        except KeyError as error:
            raise ConfigError(f"{path} lacks {error}. Restore the file.") from None
        except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise ConfigError(f"{path} describes no model: {error}. Restore the file.") from None
        #: The content of config.json, to be saved with the tuned weights.
        self.config_json: dict[str, Any] = config_json | {"architectures": [class_name]}
        self._intermediate_size = hf_config.get("intermediate_size")
        self.attention_dropout: float = hf_config.get("attention_dropout", 0)
        self.has_experts = bool(self.config.routers)
        #: Whether config.json says that the weights are stored in bfloat16.
        self.is_bf16 = "bfloat16" in (config_json.get("dtype"), config_json.get("torch_dtype"))
        if "quantization_config" in hf_config:  # MXFP4, which is read as bfloat16.
            self.is_bf16 = True
        #: The longest sequence that the model was made for.
        self.max_context = self.config.max_context(positions)

    @cached_property
    def folder(self) -> Path:
        """The folder of the weights, which are downloaded now if need be."""
        return hub.model_folder(self.name)

    @cached_property
    def weights(self) -> dict[str, WeightRef]:
        """References to the stored weights, by the path of the parameter that each fills."""
        tensors = [
            tensor
            for tensor in self._tensors
            if not self.family.is_unused(self.config, tensor.name)
        ]
        # A score head has one name and one layout, whatever a family does to its other tensors.
        score = {tensor.name: tensor for tensor in tensors if tensor.name == SCORE_WEIGHT}
        if self.config.score_head and not score:
            raise ConfigError(
                f"{self.name} is {self.config.score_head.kind} by its config.json, and its weights "
                f"lack the head, {SCORE_WEIGHT}. With a new head its scores would mean nothing. "
                "Use a copy that was saved with its head."
            )
        others = [tensor for tensor in tensors if tensor.name not in score]
        try:
            stored = {**self.family.map_weights(self.config, others), **score}
        except ValueError as error:
            raise self.mismatch_error(str(error)) from None
        if self.config.tie_word_embeddings or self.config.score_head:
            stored.pop(_HEAD, None)
        return stored

    def generation_config(self) -> dict[str, Any]:
        """Return the content of generation_config.json, which may be missing."""
        file = self.folder / "generation_config.json"
        return read_json(file) if is_genuine_file(file) else {}

    def layout(self, paths: Iterable[str]) -> dict[str, WeightRef]:
        """Return where a tuned model's files hold these parameters."""
        return {path: self.family.saved_as(path, self.weights[path]) for path in paths}

    @property
    def unused_tensors(self) -> list[TensorRef]:
        """The tensors that we do not load, but copy into a tuned model for other loaders."""
        return [
            tensor for tensor in self._tensors if self.family.is_unused(self.config, tensor.name)
        ]

    @cached_property
    def _tensors(self) -> list[TensorRef]:
        return [
            TensorRef(file, name, shape)
            for file in hub.weight_files(self.folder)
            for name, shape in stored_shapes(file).items()
            if not name.endswith("rotary_emb.inv_freq")
        ]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """A digest of the weights, and the hyperparameters. Its folder and shards do not count."""
        # The stored format has these keys even where all layers have experts.
        dense = {"intermediate_size": self._intermediate_size, "mlp_bias": False}
        return {"weights": self._digest(sorted(self.weights)), **dense, **self.config.identity()}

    def short_digest(self) -> str:
        """Hash two tensors, which is all that the earliest checkpoints record of their model."""
        paths = ("model.layers.0.self_attn.o_proj.weight", "model.norm.weight")
        return self._digest([path for path in paths if path in self.weights])

    def mismatch_error(self, *problems: str) -> ConfigError:
        """Return the error for weights that do not match config.json."""
        return ConfigError(
            f"The weights in {self.folder} do not fit its config.json: it "
            f"{'; it '.join(problems)}. Fetch the model again, or use one of a supported "
            "architecture."
        )

    def _digest(self, paths: list[str]) -> str:
        digest = xxhash.xxh3_128()
        for path in paths:
            for part in self.weights[path].parts:
                digest.update(part.read().tobytes())
        return digest.hexdigest()


def _unsupported_head_options(
    config_json: Mapping[str, Any], head: ScoreHeadConfig
) -> Iterator[str]:
    """Name a head whose outputs are neither one score nor the logits of one choice."""
    problem_type = config_json.get("problem_type")
    if not head.is_reward and problem_type not in (None, "single_label_classification"):
        yield f"problem_type: {problem_type}"


def with_score_head(files: ModelFiles, head: ScoreHeadConfig | None) -> ModelFiles:
    """Return a view of a model's files with this score head, or the files if they have it."""
    if head is None or head == files.config.score_head:
        return files
    return _ClassifierFiles(files, head)


def with_embeddings(files: ModelFiles, spec: EmbeddingSpec) -> ModelFiles:
    """Return a view of a model's files with the vocabulary size and the tying of `spec`."""
    if spec == EmbeddingSpec.from_config(files.config):
        return files
    return _ResizedModelFiles(files, spec)


class _View(ModelFiles):
    """A model's files, seen as tuning changes the model's shape. Its identity stays."""

    def __init__(self, base: ModelFiles) -> None:
        # Take over what `base` has read from config.json, but not its cached properties.
        vars(self).update({k: v for k, v in vars(base).items() if not hasattr(ModelFiles, k)})
        self._base = base

    @cached_property
    def identity(self) -> dict[str, Any]:
        return self._base.identity


class _ClassifierFiles(_View):
    """A model's files, seen with a new score head in place of whichever head they have."""

    def __init__(self, base: ModelFiles, head: ScoreHeadConfig) -> None:
        super().__init__(base)
        self.config = base.config.with_score_head(head)
        self._shape = [len(head.labels), base.config.hidden_size]
        kept = {k: v for k, v in base.config_json.items() if k not in _LABEL_COUNT_KEYS}
        architectures = [self.family.classifier_class_name]
        self.config_json = kept | head.to_hf() | {"architectures": architectures}

    @cached_property
    def weights(self) -> dict[str, WeightRef]:
        stored = {path: ref for path, ref in self._base.weights.items() if path != _HEAD}
        return stored | {SCORE_WEIGHT: NewTensorRef(SCORE_WEIGHT, self._shape)}

    def layout(self, paths: Iterable[str]) -> dict[str, WeightRef]:
        paths = list(paths)
        layout = self._base.layout(path for path in paths if path != SCORE_WEIGHT)
        if SCORE_WEIGHT in paths:
            layout[SCORE_WEIGHT] = TensorRef(self.folder, SCORE_WEIGHT, self._shape)
        return layout


class _ResizedModelFiles(_View):
    """A model's files, seen with resized embeddings or an untied head."""

    def __init__(self, base: ModelFiles, spec: EmbeddingSpec) -> None:
        super().__init__(base)
        self.config = dataclasses.replace(
            base.config, vocab_size=spec.vocab_size, tie_word_embeddings=spec.tie_word_embeddings
        )
        before = EmbeddingSpec.from_config(base.config).to_json()
        changes = {key: value for key, value in spec.to_json().items() if value != before[key]}
        self.config_json = base.config_json | changes
        if decoder := base.config_json.get("text_config"):
            self.config_json["text_config"] = decoder | changes

    @cached_property
    def weights(self) -> dict[str, WeightRef]:
        stored = dict(self._base.weights)
        tables = [path for path in stored if path.endswith("embed_tokens.weight")]
        if not self.config.tie_word_embeddings:
            if self._base.config.tie_word_embeddings:
                stored.update((_HEAD, stored[path]) for path in tables)
            if _HEAD in stored:
                tables.append(_HEAD)
        size = [self.config.vocab_size, self.config.hidden_size]
        return stored | {path: ResizedTensorRef(stored[path], size) for path in tables}

    def layout(self, paths: Iterable[str]) -> dict[str, WeightRef]:
        paths = list(paths)
        layout = self._base.layout(path for path in paths if path in self._base.weights)
        is_transposed = is_paddle_layout(layout)
        for path in paths:
            if isinstance(table := self.weights[path], ResizedTensorRef):
                new_head = TensorRef(table.parts[0].file, _HEAD, [], is_transposed)
                tensor, shape = layout.get(path, new_head).parts[0], table.hf_shape
                layout[path] = tensor._replace(shape=shape[::-1] if tensor.transposed else shape)
        return layout
