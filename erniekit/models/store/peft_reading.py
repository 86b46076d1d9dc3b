"""Reading an adapter of Hugging Face's `peft`. Each of its tensors is used, or it is refused."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from erniekit.errors import ConfigError
from erniekit.hub import ADAPTER_WEIGHTS
from erniekit.messages import some_of
from erniekit.models.layers import Stack
from erniekit.models.lora import LoRA
from erniekit.models.model import Model, is_meant
from erniekit.models.store import peft_names
from erniekit.models.store.arrays import read_array, stored_shapes
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.loading import linear_weights
from erniekit.models.store.peft_options import PeftOptions
from erniekit.models.store.saved import Saved
from erniekit.models.tuning import Tables, Tuning

_Read = Callable[[], NDArray[Any]]
#: `peft` puts these between a module that it wraps and that module's own tensors.
_WRAPPERS = re.compile(r"(\.(base_layer|token_adapter|modules_to_save))+(?=\.(weight|bias)$)")
_TABLES = ("embed_tokens", "lm_head")


class PeftAdapter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / ADAPTER_WEIGHTS
        self._options = PeftOptions.read(folder)
        if not self._file.is_file():
            raise ConfigError(
                f"{folder} holds no {ADAPTER_WEIGHTS}, and pickled weights are never loaded. Have "
                "peft save the adapter again."
            )
        stored = stored_shapes(self._file)
        # A resized table is also saved from within its wrapper. The plainest name is what counts.
        keys = sorted((key for key in stored if ".original_module." not in key), key=len)[::-1]
        self._keys = {_WRAPPERS.sub("", key.removeprefix(peft_names.PREFIX)): key for key in keys}
        self._shapes = {name: stored[key] for name, key in self._keys.items()}
        self._unused = set(self._keys)

    def tables(self, base: Tables) -> Tables:
        """`peft` unties a table that it wraps, unless it is told not to."""
        options, shapes = self._options, self._shapes.items()
        whole = [s[0] for name, s in shapes if s and name.removesuffix(".weight").endswith(_TABLES)]
        ids = [token for own in options.tokens.values() for token in own]
        adapts = any(re.search(rf"({'|'.join(_TABLES)})\.lora_", name) for name in self._keys)
        saves = any(name.endswith(_TABLES) for name in options.modules_to_save)
        unties = (adapts or saves) and not options.ensure_weight_tying
        unties |= f"lm_head.{peft_names.ROWS}" in self._keys
        # Each token beyond the base's has a row here, which bounds a size that is mistyped.
        size = min(max(base.vocab_size - 1, *ids, 0) + 1, base.vocab_size + len(ids))
        return Tables(max(whole, default=size), base.tie_word_embeddings and not unties)

    def saved(self, files: ModelFiles, model: Model) -> Saved:
        """Both have this adapter's tables, and `model` is empty."""
        adapters, values = self._adapters(model)
        whole = self._whole(files, model)
        rows = {}
        for path in model.tables():
            if read := self._rows(path, model):
                rows[path] = tuple(sorted(self._options.tokens_of(path)))
                values[f"{path}.rows"] = read
        drops = self._drops_corrections(files, model)
        if model.shape.tie_word_embeddings:  # These repeat the embeddings'.
            has_embeddings = f"{model.tables()[0]}.weight" in whole
            self._unused -= {n for n in self._keys if has_embeddings and n.startswith("lm_head.")}
        self._refuse_unused()
        tuning = Tuning(
            tables=Tables.of(model.shape),
            adapters=adapters,
            whole=frozenset(whole),
            rows=rows,
            drops_corrections=drops,
        )
        return Saved(self._folder, tuning, values | whole)

    def _adapters(self, model: Model) -> tuple[dict[str, LoRA], dict[str, _Read]]:
        layers, named = dict(model.named_sublayers()), self._options.target_parameters
        adapters = {
            path: self._options.lora_of(path)
            for path in model.lora_targets()
            if f"{path}.lora_A.weight" in self._keys
            or (isinstance(layers[path], Stack) and any(is_meant(name, path) for name in named))
        }
        values: dict[str, _Read] = {}
        for path, key in peft_names.matrix_keys(adapters).items():
            layer, _, matrix = path.rpartition(".")
            size = layers[layer].weight.shape
            experts, outputs, inputs = size if size[2:] else (1, *size[::-1])
            rank = experts * adapters[layer].rank
            read = self._take(key, [rank, inputs] if matrix == "lora_A" else [outputs, rank])
            values[path] = _then(read, partial(peft_names.as_ours, path, experts=experts))
        return adapters, values

    def _whole(self, files: ModelFiles, model: Model) -> dict[str, _Read]:
        """With those whose adapter is folded in: a table's, or a router's."""
        linear, values = linear_weights(model), {}
        for path, parameter in model.trained_parameters().items():
            size, read = parameter.shape[:: -1 if path in linear else 1], None
            if (key := peft_names.whole_key(path)) in self._keys:
                read = self._take(key, size)
            if len(size) == 2 and path not in linear:
                read = self._folded(path, size, read, files) or read
            if read:
                values[path] = _then(read, np.transpose) if path in linear else read
        return values

    def _folded(
        self, path: str, size: list[int], whole: _Read | None, files: ModelFiles
    ) -> _Read | None:
        layer, (height, width) = path.removesuffix(".weight"), size
        if is_lookup := f"{layer}.lora_embedding_A" in self._keys:
            names, (height, width) = ("lora_embedding_A", "lora_embedding_B"), size[::-1]
        elif f"{layer}.lora_A.weight" in self._keys:
            names = "lora_A.weight", "lora_B.weight"
        else:
            return None
        is_parameter = any(is_meant(name, path) for name in self._options.target_parameters)
        lora = self._options.lora_of(path if is_parameter else layer)
        first = self._take(f"{layer}.{names[0]}", [lora.rank, width])
        second = self._take(f"{layer}.{names[1]}", [height, lora.rank])

        def read() -> NDArray[Any]:
            update = second().astype(np.float32) @ first().astype(np.float32) * lora.scale
            return (whole or files.stored[path].upright)() + (update.T if is_lookup else update)

        return read

    def _rows(self, table: str, model: Model) -> _Read | None:
        """In the order of their tokens."""
        if (key := f"{table}.{peft_names.ROWS}") not in self._keys:
            return None
        ids = self._options.tokens_of(table)
        if len({token for token in ids if 0 <= token < model.shape.vocab_size}) != len(ids):
            raise self._misfit(["trainable_token_indices"])
        read = self._take(key, [len(ids), model.shape.hidden_size])
        return _then(read, lambda rows: rows[np.argsort(ids)])

    def _drops_corrections(self, files: ModelFiles, model: Model) -> bool:
        """A router's correction is never trained, so an adapter has the base's, or zeros."""
        frozen = {path: p.shape for path, p in model.named_parameters() if p.stop_gradient}
        own = {path: self._take(path, frozen[path])() for path in frozen if path in self._keys}
        if own and len(own) == len(frozen) and not any(values.any() for values in own.values()):
            return True
        for path, values in own.items():
            own_values, bases = (
                array.astype(np.float32) for array in (values, files.stored[path].upright())
            )
            if not np.allclose(own_values, bases, rtol=0.01):  # `peft` may have rounded them.
                raise self._misfit([path])
        return False

    def _take(self, name: str, shape: list[int]) -> _Read:
        if self._shapes.get(name) != shape:
            raise self._misfit([name])
        self._unused.discard(name)
        return partial(read_array, self._file, self._keys[name])

    def _refuse_unused(self) -> None:
        if any(re.search(r"\.experts\.\d+\.", name) for name in self._unused):
            raise ConfigError(
                f"{self._folder} has target_modules within single experts, which is not "
                "implemented. Merge it with the peft that made it, and name that model."
            )
        if self._unused:
            raise self._misfit(sorted(self._unused))

    def _misfit(self, names: Iterable[str]) -> ConfigError:
        return ConfigError(
            f"The adapter {self._folder} does not fit its base model: {some_of(names, 3)}. Use "
            "the model that it was trained on. If that is this one, its target_modules or "
            "modules_to_save has a layer that cannot be read: merge it with peft."
        )


def _then(read: _Read, change: Callable[[NDArray[Any]], NDArray[Any]]) -> _Read:
    return lambda: change(read())
