"""A model's files in Hugging Face layout: its family and config at once, its weights on demand."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from erniekit import hub, registry
from erniekit.checkpoint.side_files import is_what_it_is_named
from erniekit.errors import ConfigError
from erniekit.models.config import MoEModelConfig
from erniekit.models.family import Family
from erniekit.models.safetensors_io import stored_shapes
from erniekit.models.tensor_refs import ResizedTensorRef, Source, TensorRef
from erniekit.models.trainable import EmbeddingSpec
from erniekit.utils.files import read_json


class ModelFiles:
    """A model's files, read once: its family and shape at once, and its weights on need."""

    def __init__(self, name: str) -> None:
        """Refuses what cannot be computed before any weight is fetched."""
        self.name = name
        path = hub.config_folder(name) / "config.json"
        settings = read_json(path)
        kind = settings.get("model_type")
        if str(kind) not in registry.FAMILIES:
            raise ConfigError(
                f"{path}: the architecture {kind!r} is not implemented. "
                f"Use a model of type {', '.join(registry.FAMILIES)}."
            )
        self.family: Family = registry.load(registry.FAMILIES[kind])()
        try:
            given = self.family.given(settings)
            if unknown := list(self.family.not_implemented(given)):
                raise ConfigError(
                    f"{path} asks for {', '.join(unknown)}, which is not implemented. "
                    "Use another model, or turn the option off in a copy of the model's folder."
                )
            self.shape = self.family.shape(given)
            positions = float(given.get("max_position_embeddings", "inf"))
        except ConfigError:
            raise
        except KeyError as error:
            raise ConfigError(f"{path} lacks {error}. Restore the file.") from None
        except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
            raise ConfigError(f"{path} describes no model: {error}. Restore the file.") from None
        #: The content of config.json, to be saved with the tuned weights.
        self.settings: dict[str, Any] = settings | {"architectures": [self.family.class_name]}
        self.attention_dropout: float = given.get("attention_dropout", 0)
        self.has_experts = isinstance(self.shape, MoEModelConfig)
        #: Whether it says that the weights are stored in bfloat16.
        self.is_narrow = "bfloat16" in (settings.get("dtype"), settings.get("torch_dtype"))
        #: The longest sequence that the model was made for.
        self.context = positions * self.shape.rope.stretch

    @cached_property
    def folder(self) -> Path:
        """Where the weights are. They are fetched now, if need be."""
        return hub.model_folder(self.name)

    @cached_property
    def stored(self) -> dict[str, Source]:
        """By the path of the parameter that each fills."""
        tensors = [tensor for tensor in self._tensors if not self.family.is_unused(tensor.name)]
        try:
            stored = dict(self.family.parameters(self.shape, tensors))
        except ValueError as error:
            raise self.misfit(str(error)) from None
        if self.shape.tie_word_embeddings:
            stored.pop("lm_head.weight", None)
        return stored

    def generation_settings(self) -> dict[str, Any]:
        file = self.folder / "generation_config.json"
        return read_json(file) if is_what_it_is_named(file) else {}

    def layout(self, paths: Iterable[str]) -> dict[str, Source]:
        """Where a tuned model's files hold these parameters."""
        return {path: self.family.saved_as(path, self.stored[path]) for path in paths}

    @property
    def unused(self) -> list[TensorRef]:
        return [tensor for tensor in self._tensors if self.family.is_unused(tensor.name)]

    @cached_property
    def _tensors(self) -> list[TensorRef]:
        return [
            TensorRef(file, name, dimensions)
            for file in hub.weight_files(self.folder)
            for name, dimensions in stored_shapes(file).items()
            if not name.endswith("rotary_emb.inv_freq")
        ]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that the model computes with, wherever it lies and however it is cut into shards."""
        return {"weights": self._digest(sorted(self.stored)), **self.shape.described()}

    def short_digest(self) -> str:
        """All that the earliest checkpoints know of their model."""
        paths = ("model.layers.0.self_attn.o_proj.weight", "model.norm.weight")
        return self._digest([path for path in paths if path in self.stored])

    def misfit(self, *problems: str) -> ConfigError:
        return ConfigError(
            f"The weights in {self.folder} do not fit its config.json: it "
            f"{'; it '.join(problems)}. Fetch the model again, or use one of a supported "
            "architecture."
        )

    def _digest(self, paths: list[str]) -> str:
        digest = xxhash.xxh3_128()
        for part in (part for path in paths for part in self.stored[path].parts):
            digest.update(part.read().tobytes())
        return digest.hexdigest()


_HEAD = "lm_head.weight"


def with_tables(files: ModelFiles, tables: EmbeddingSpec) -> ModelFiles:
    """A model's files, seen with another size of vocabulary or with a head of its own."""
    return files if tables == EmbeddingSpec.of(files.shape) else _WithTables(files, tables)


class _WithTables(ModelFiles):
    """Its identity stays the base's."""

    def __init__(self, base: ModelFiles, tables: EmbeddingSpec) -> None:
        vars(self).update({k: v for k, v in vars(base).items() if not hasattr(ModelFiles, k)})
        self._base, self.shape = base, dataclasses.replace(base.shape, **tables._asdict())
        changes = {k: v for k, v in tables._asdict().items() if v != getattr(base.shape, k)}
        self.settings = base.settings | changes
        if decoder := base.settings.get("text_config"):
            self.settings["text_config"] = decoder | changes

    @cached_property
    def stored(self) -> dict[str, Source]:
        stored = dict(self._base.stored)
        tables = [path for path in stored if path.endswith("embed_tokens.weight")]
        if not self.shape.tie_word_embeddings:
            if self._base.shape.tie_word_embeddings:
                stored.update((_HEAD, stored[path]) for path in tables)
            tables += {_HEAD} & stored.keys()
        size = [self.shape.vocab_size, self.shape.hidden_size]
        return stored | {path: ResizedTensorRef(stored[path], size) for path in tables}

    @cached_property
    def identity(self) -> dict[str, Any]:
        return self._base.identity

    def layout(self, paths: Iterable[str]) -> dict[str, Source]:
        paths = list(paths)
        layout = self._base.layout(path for path in paths if path in self._base.stored)
        is_flipped = any(part.flipped for source in layout.values() for part in source.parts)
        for path in paths:
            if isinstance(table := self.stored[path], ResizedTensorRef):
                head = TensorRef(table.parts[0].file, _HEAD, [], is_flipped)
                own = layout.get(path, head).parts[0]
                layout[path] = own._replace(shape=table.upright_shape[:: -1 if own.flipped else 1])
        return layout
