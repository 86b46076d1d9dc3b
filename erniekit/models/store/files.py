"""A model's files, read once: its family and shape at once, and its weights on need."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from erniekit import hub, registry
from erniekit.errors import ConfigError
from erniekit.files import read_json
from erniekit.models.family import Family
from erniekit.models.mixture.shape import MixtureShape
from erniekit.models.store.arrays import stored_shapes
from erniekit.models.store.side_files import is_what_it_is_named
from erniekit.models.store.stored import Source, Stored


class ModelFiles:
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
        self.has_experts = isinstance(self.shape, MixtureShape)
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
    def unused(self) -> list[Stored]:
        return [tensor for tensor in self._tensors if self.family.is_unused(tensor.name)]

    @cached_property
    def _tensors(self) -> list[Stored]:
        return [
            Stored(file, name, dimensions)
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
