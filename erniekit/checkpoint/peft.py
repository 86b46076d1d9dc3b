"""Read and write LoRA adapters in the format of Hugging Face's `peft`.

Every option and tensor of an adapter is used or known to have no effect, or it is refused.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from erniekit.checkpoint.loading import initial_values, linear_weights
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.checkpoint.provenance import lasting
from erniekit.checkpoint.tuned_weights import TunedWeights
from erniekit.errors import ConfigError
from erniekit.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, HubName
from erniekit.models.layers import GroupedLinear
from erniekit.models.lora import LoRA
from erniekit.models.model import Model, is_meant
from erniekit.models.safetensors_io import Arrays, read_array, stored_shapes, write_arrays
from erniekit.models.trainable import EmbeddingSpec, TrainableSpec
from erniekit.utils.files import read_json, write_json
from erniekit.utils.text import excerpt, some_of

# WAS-MODULE-DOC What `peft` calls our parameters, and how it lays a stack's matrices out.


PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"


def is_stack(path: str) -> bool:
    return ".experts." in path


def matrix_keys(adapted: Collection[str]) -> dict[str, str]:
    """By our paths. `peft` wraps the experts once for each adapted stack, the first innermost."""
    modules = {path: path for path in adapted}
    stacks = filter(is_stack, adapted)
    for experts, own in itertools.groupby(stacks, lambda path: path.rpartition(".")[0]):
        for depth, path in enumerate(reversed(list(own))):
            modules[path] = experts + ".base_layer" * depth
    return {
        f"{path}.{matrix}": f"{module}.{matrix}.weight"
        for path, module in modules.items()
        for matrix in ("lora_A", "lora_B")
    }


def whole_key(path: str) -> str:
    """To `transformers`, a stack is a parameter of the experts, and no layer."""
    return path.removesuffix(".weight") if is_stack(path) else path


def as_pefts(path: str, matrix: NDArray[Any]) -> NDArray[Any]:
    """Of a stack, A is [experts x rank, in] there, and B is [out, rank x experts]."""
    if matrix.ndim == 2:
        return matrix.T
    if path.endswith("lora_A"):
        return matrix.reshape(-1, matrix.shape[2])
    return matrix.transpose(1, 2, 0).reshape(matrix.shape[1], -1)


def as_ours(path: str, matrix: NDArray[Any], experts: int) -> NDArray[Any]:
    if not is_stack(path):
        return matrix.T
    if path.endswith("lora_A"):
        return matrix.reshape(experts, -1, matrix.shape[1])
    return matrix.reshape(matrix.shape[0], -1, experts).transpose(2, 0, 1)


# WAS-MODULE-DOC An adapter_config.json. An option is refused unless it is known to be read, or to
# do nothing.


#: These only choose layers or first values, and the tensors show the outcome.
_WITHOUT_EFFECT = frozenset(
    (
        *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
        *("inference_mode", "lora_dropout", "bias", "target_modules", "exclude_modules"),
        *("layers_to_transform", "layers_pattern", "megatron_core", "qalora_group_size"),
        *("eva_config", "runtime_config"),
    )
)
#: The other values of `init_lora_weights` change the base, which the adapter's files do not hold.
_IMPLEMENTED = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),
}
_PATTERN_SECONDS = 1


class PeftOptions(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, folder: Path) -> "PeftOptions":
        file = folder / ADAPTER_CONFIG
        given = {key: value for key, value in read_json(file).items() if value is not None}
        if lacking := list(cls._not_implemented(given)):
            raise ConfigError(
                f"{folder} uses {some_of(lacking)}, which is not implemented. Merge it with peft's "
                "merge_and_unload, and name the model that this saves."
            )
        try:
            return cls(**given)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise ConfigError(
                f"{file}: {key} is {excerpt(given[key])}. Restore the file."
            ) from None

    @classmethod
    def _not_implemented(cls, given: dict[Any, Any]) -> Iterator[str]:
        for key, values in _IMPLEMENTED.items():
            if given.get(key) and given[key] not in values:
                yield f"{key}: {excerpt(given[key])}"
                return  # Another method's own options would only distract.
        known = {*_WITHOUT_EFFECT, *_IMPLEMENTED, *cls.model_fields}
        yield from (key for key, value in given.items() if value and key not in known)

    def lora_of(self, path: str) -> LoRA:
        return LoRA(
            rank=_by_pattern(self.rank_pattern, path, self.r),
            alpha=_by_pattern(self.alpha_pattern, path, self.lora_alpha),
            rank_stabilised=self.use_rslora,
        )

    @property
    def tokens(self) -> dict[str, list[int]]:
        """By the end of a table's path. A bare list is for the embeddings."""
        given = self.trainable_token_indices
        return given if isinstance(given, dict) else {"embed_tokens": given}

    def tokens_of(self, table: str) -> list[int]:
        return next((ids for name, ids in self.tokens.items() if table.endswith(name)), [])


def _by_pattern(patterns: dict[str, Any], path: str, otherwise: Any) -> Any:
    """The first that matches the path's end wins."""
    for pattern, value in patterns.items():
        try:
            if regex.match(rf"(.*\.)?({pattern})$", path, timeout=_PATTERN_SECONDS):
                return value
        except (regex.error, TimeoutError):
            raise ConfigError(
                f"The adapter's pattern {excerpt(pattern)} cannot be matched. Fix {ADAPTER_CONFIG}."
            ) from None
    return otherwise


# WAS-MODULE-DOC Reading an adapter of Hugging Face's `peft`. Each of its tensors is used, or it is
# refused.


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
        self._keys = {_WRAPPERS.sub("", key.removeprefix(PREFIX)): key for key in keys}
        self._shapes = {name: stored[key] for name, key in self._keys.items()}
        self._unused = set(self._keys)

    def tables(self, base: EmbeddingSpec) -> EmbeddingSpec:
        """`peft` unties a table that it wraps, unless it is told not to."""
        options, shapes = self._options, self._shapes.items()
        whole = [s[0] for name, s in shapes if s and name.removesuffix(".weight").endswith(_TABLES)]
        ids = [token for own in options.tokens.values() for token in own]
        adapts = any(re.search(rf"({'|'.join(_TABLES)})\.lora_", name) for name in self._keys)
        saves = any(name.endswith(_TABLES) for name in options.modules_to_save)
        unties = (adapts or saves) and not options.ensure_weight_tying
        unties |= f"lm_head.{ROWS}" in self._keys
        # Each token beyond the base's has a row here, which bounds a size that is mistyped.
        size = min(max(base.vocab_size - 1, *ids, 0) + 1, base.vocab_size + len(ids))
        return EmbeddingSpec(max(whole, default=size), base.tie_word_embeddings and not unties)

    def saved(self, files: ModelFiles, model: Model) -> TunedWeights:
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
        tuning = TrainableSpec(
            tables=EmbeddingSpec.of(model.shape),
            adapters=adapters,
            whole=frozenset(whole),
            rows=rows,
            drops_corrections=drops,
        )
        return TunedWeights(self._folder, tuning, values | whole)

    def _adapters(self, model: Model) -> tuple[dict[str, LoRA], dict[str, _Read]]:
        layers, named = dict(model.named_sublayers()), self._options.target_parameters
        adapters = {
            path: self._options.lora_of(path)
            for path in model.lora_targets()
            if f"{path}.lora_A.weight" in self._keys
            or (
                isinstance(layers[path], GroupedLinear)
                and any(is_meant(name, path) for name in named)
            )
        }
        values: dict[str, _Read] = {}
        for path, key in matrix_keys(adapters).items():
            layer, _, matrix = path.rpartition(".")
            size = layers[layer].weight.shape
            experts, outputs, inputs = size if size[2:] else (1, *size[::-1])
            rank = experts * adapters[layer].rank
            read = self._take(key, [rank, inputs] if matrix == "lora_A" else [outputs, rank])
            values[path] = _then(read, partial(as_ours, path, experts=experts))
        return adapters, values

    def _whole(self, files: ModelFiles, model: Model) -> dict[str, _Read]:
        """With those whose adapter is folded in: a table's, or a router's."""
        linear, values = linear_weights(model), {}
        for path, parameter in model.trained_parameters().items():
            size, read = parameter.shape[:: -1 if path in linear else 1], None
            if (key := whole_key(path)) in self._keys:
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
        if (key := f"{table}.{ROWS}") not in self._keys:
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


def save_adapter(
    folder: Path, model: Model, trained: Arrays, tuning: TrainableSpec, base: ModelFiles
) -> None:
    """Writing an adapter in the files that Hugging Face's `peft` reads."""
    adapters, modules = tuning.adapters or {}, _whole_modules(model, tuning)
    arrays = _arrays(model, dict(trained), tuning, modules, base)
    write_arrays(folder / ADAPTER_WEIGHTS, {PREFIX + k: v for k, v in arrays.items()})
    on_hub, stacks = HubName.parse(base.name), list(filter(is_stack, adapters))
    [(usual, _)] = Counter(adapters.values()).most_common(1)
    has_biases = any(not path.startswith(tuple(f"{m}." for m in modules)) for path in tuning.whole)
    where_needed = {
        "revision": on_hub and on_hub.revision,
        "target_parameters": stacks,
        "rank_pattern": _exceptions(adapters, "rank", usual),
        "alpha_pattern": _exceptions(adapters, "alpha", usual),
        "modules_to_save": modules,
        "ensure_weight_tying": model.shape.tie_word_embeddings and model.tables()[0] in modules,
        "trainable_token_indices": {path: list(ids) for path, ids in tuning.rows.items()},
    }
    description = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": on_hub.repository if on_hub else lasting(base.name),
        "r": usual.rank,
        "lora_alpha": int(usual.alpha) if usual.alpha == int(usual.alpha) else usual.alpha,
        # `peft` would refuse to load experts with dropout, which only training uses.
        "lora_dropout": 0.0 if stacks else usual.dropout,
        "use_rslora": usual.rank_stabilised,
        "target_modules": _target_modules(model, [p for p in adapters if not is_stack(p)]),
        **{key: value for key, value in where_needed.items() if value},
        "bias": "all" if has_biases else "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, description)


def _whole_modules(model: Model, tuning: TrainableSpec) -> list[str]:
    """A correction that is dropped is saved as zeros, so that `peft` computes the same."""
    weights = (path for path in tuning.whole if not path.endswith(".bias"))
    modules = {whole_key(path).rpartition(".")[0] for path in weights}
    apart = [path.split(".") for path in model.zeroed]
    return sorted(modules | {parts[-2] for parts in apart if ".".join(parts[:-2]) not in modules})


def _arrays(
    model: Model,
    trained: dict[str, NDArray[Any]],
    tuning: TrainableSpec,
    modules: list[str],
    base: ModelFiles,
) -> dict[str, NDArray[Any]]:
    adapters, linear = tuning.adapters or {}, linear_weights(model)
    keys = matrix_keys(adapters)
    arrays = {key: as_pefts(path, trained[path]) for path, key in keys.items()}
    arrays |= {f"{path}.{ROWS}": trained[f"{path}.rows"] for path in tuning.rows}
    starts = tuple(f"{module}." for module in modules)
    for path, _ in model.named_parameters():
        layer, _, name = path.rpartition(".")
        if path in tuning.whole:
            key = f"{layer}.base_layer.{name}" if layer in adapters else whole_key(path)
            arrays[key] = trained[path].T if path in linear else trained[path]
        elif path in model.zeroed or path.startswith(starts):  # `peft` wants a module whole.
            arrays[path] = initial_values(base, model, path)
    if model.shape.tie_word_embeddings and (table := model.tables()[0]) in modules:
        arrays["lm_head.weight"] = arrays[f"{table}.weight"]
    return arrays


def _exceptions(adapters: Mapping[str, LoRA], name: str, usual: LoRA) -> dict[str, float]:
    values = {re.escape(path): getattr(lora, name) for path, lora in adapters.items()}
    return {pattern: value for pattern, value in values.items() if value != getattr(usual, name)}


def _target_modules(model: Model, adapted: list[str]) -> list[str]:
    """`peft` adapts every layer whose path ends in one of these."""
    names = list(dict.fromkeys(path.rpartition(".")[2] for path in adapted))
    meant = {path for path, _ in model.named_sublayers() if path.rpartition(".")[2] in names}
    # To `peft`, an MLP's bare names mean the experts too, and at twice the rank.
    has_experts = any(isinstance(layer, GroupedLinear) for layer in model.sublayers())
    is_plain = not has_experts or all(".self_attn." in path for path in adapted)
    return names if is_plain and meant == set(adapted) else adapted
