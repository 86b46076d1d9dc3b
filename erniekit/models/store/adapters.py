"""Adapters in the files that Hugging Face's `peft` reads."""

import dataclasses
import itertools
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from erniekit.errors import ConfigError
from erniekit.files import read_json, write_json
from erniekit.hubs.names import HubName
from erniekit.messages import some_of
from erniekit.models.layers import Stack
from erniekit.models.lora import LoRA, adapters_of, add_adapters
from erniekit.models.model import Model, is_meant
from erniekit.models.store.arrays import Arrays, read_array, stored_shapes, write_arrays
from erniekit.models.store.locating import ADAPTER_CONFIG, ADAPTER_WEIGHTS, lasting
from erniekit.models.store.tensors import assign

_PREFIX = "base_model.model."
_NOT_IMPLEMENTED = ("use_dora", "fan_in_fan_out", "layer_replication", "alora_invocation_tokens")
#: `peft` gives the experts' first stack twice the rank and alpha, where both its halves are named.
_FUSED_PATTERN = r".*\.gate_up_proj"
_PATTERNS = ("rank_pattern", "alpha_pattern")


def save_adapter(folder: Path, model: Model, matrices: Arrays, lora: LoRA, base: str) -> None:
    keys, stacks = _keys(model), _stacks(model)
    arrays = {keys[path]: _as_pefts(path, matrix) for path, matrix in matrices}
    zeros = {key: np.zeros(shape, np.float32) for key, shape in _zeroed(model).items()}
    write_arrays(folder / ADAPTER_WEIGHTS, arrays | zeros)
    on_hub = HubName.parse(base)
    description = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": on_hub.repository if on_hub else lasting(base),
        **({"revision": on_hub.revision} if on_hub and on_hub.revision else {}),
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        # `peft` would refuse to load experts with dropout, which only training uses.
        "lora_dropout": 0.0 if stacks else lora.dropout,
        "use_rslora": lora.rank_stabilised,
        "target_modules": _target_modules(model),
        **({"target_parameters": stacks} if stacks else {}),
        **({"modules_to_save": sorted({key.split(".")[-2] for key in zeros})} if zeros else {}),
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, description)


def load_adapter(folder: Path, model: Model) -> None:
    """Put a saved adapter on the model, unmerged."""
    description = read_json(folder / ADAPTER_CONFIG)
    options = [key for key in _NOT_IMPLEMENTED if description.get(key)]
    options += [key for key in _PATTERNS if {*(description.get(key) or ())} - {_FUSED_PATTERN}]
    if options:
        raise ConfigError(f"{folder} uses {some_of(options)}, which is not implemented.")
    lora = LoRA(
        rank=description["r"],
        alpha=description["lora_alpha"],
        rank_stabilised=bool(description.get("use_rslora")),
    )
    file = folder / ADAPTER_WEIGHTS
    shapes = stored_shapes(file)
    rank, alpha = ((description.get(key) or {}).get(_FUSED_PATTERN) for key in _PATTERNS)
    fused = dataclasses.replace(lora, rank=rank or lora.rank, alpha=alpha or lora.alpha)
    paths = _adapted(model, shapes, description.get("target_parameters") or ())
    add_adapters(model, {path: fused if path.endswith(".gate_up_proj") else lora for path in paths})
    others = [key for key in shapes if ".lora_" not in key]
    if others and not any(read_array(file, key).any() for key in others):
        model.drop_corrections()
    keys, matrices = _keys(model), model.trained_parameters()
    wanted = {
        keys[path]: list(_as_pefts(path, np.empty(matrix.shape, bool)).shape)
        for path, matrix in matrices.items()
    } | {key: shape for key, shape in _zeroed(model).items() if others}
    if misfits := [key for key in shapes | wanted if shapes.get(key) != wanted.get(key)]:
        raise ConfigError(
            f"The adapter {folder} does not fit its base model: {some_of(misfits, 3)}. "
            "Use the model that it was trained on."
        )
    for path, matrix in matrices.items():
        assign(matrix, _as_ours(path, read_array(file, keys[path]), matrix.shape))


def _adapted(model: Model, keys: Container[str], parameters: Sequence[str]) -> list[str]:
    layers = dict(model.named_sublayers())
    return [
        path
        for path in model.lora_targets()
        if f"{_PREFIX}{path}.lora_A.weight" in keys
        or (isinstance(layers[path], Stack) and any(is_meant(name, path) for name in parameters))
    ]


def _stacks(model: Model) -> list[str]:
    return [path for path, layer in adapters_of(model).items() if isinstance(layer, Stack)]


def _zeroed(model: Model) -> dict[str, list[int]]:
    """They go with the adapter, so that `peft` computes the same."""
    return {_PREFIX + path: p.shape for path, p in model.named_parameters() if path in model.zeroed}


def _target_modules(model: Model) -> list[str]:
    """`peft` adapts every layer whose path ends in one of these."""
    adapted = [path for path, layer in adapters_of(model).items() if not isinstance(layer, Stack)]
    names = list(dict.fromkeys(path.rpartition(".")[2] for path in adapted))
    meant = {path for path, _ in model.named_sublayers() if path.rpartition(".")[2] in names}
    # To `peft`, an MLP's bare names mean the experts too, and at twice the rank.
    has_experts = any(isinstance(layer, Stack) for layer in model.sublayers())
    is_plain = not has_experts or all(".self_attn." in path for path in adapted)
    return names if is_plain and meant == set(adapted) else adapted


def _keys(model: Model) -> dict[str, str]:
    """`peft` wraps the experts once for each adapted stack, the first innermost."""
    modules = {path: path for path in adapters_of(model)}
    for experts, own in itertools.groupby(_stacks(model), lambda path: path.rpartition(".")[0]):
        for depth, path in enumerate(reversed(list(own))):
            modules[path] = experts + ".base_layer" * depth
    return {
        f"{path}.{matrix}": f"{_PREFIX}{module}.{matrix}.weight"
        for path, module in modules.items()
        for matrix in ("lora_A", "lora_B")
    }


def _as_pefts(path: str, matrix: NDArray[Any]) -> NDArray[Any]:
    """Of a stack, A is [experts x rank, in] there, and B is [out, rank x experts]."""
    if matrix.ndim == 2:
        return matrix.T
    if path.endswith("lora_A"):
        return matrix.reshape(-1, matrix.shape[2])
    return matrix.transpose(1, 2, 0).reshape(matrix.shape[1], -1)


def _as_ours(path: str, matrix: NDArray[Any], shape: list[int]) -> NDArray[Any]:
    if len(shape) == 2:
        return matrix.T
    if path.endswith("lora_A"):
        return matrix.reshape(shape)
    return matrix.reshape(*shape[1:], -1).transpose(2, 0, 1)
