"""Writing an adapter in the files that Hugging Face's `peft` reads."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from erniekit.files import write_json
from erniekit.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from erniekit.hubs.names import HubName
from erniekit.models.layers import Stack
from erniekit.models.lora import LoRA
from erniekit.models.model import Model
from erniekit.models.store import peft_names
from erniekit.models.store.arrays import Arrays, write_arrays
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.loading import initial_values, linear_weights
from erniekit.models.store.locating import lasting
from erniekit.models.store.peft_names import is_stack, whole_key
from erniekit.models.tuning import Tuning


def save_adapter(
    folder: Path, model: Model, trained: Arrays, tuning: Tuning, base: ModelFiles
) -> None:
    adapters, modules = tuning.adapters or {}, _whole_modules(model, tuning)
    arrays = _arrays(model, dict(trained), tuning, modules, base)
    write_arrays(folder / ADAPTER_WEIGHTS, {peft_names.PREFIX + k: v for k, v in arrays.items()})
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


def _whole_modules(model: Model, tuning: Tuning) -> list[str]:
    """A correction that is dropped is saved as zeros, so that `peft` computes the same."""
    weights = (path for path in tuning.whole if not path.endswith(".bias"))
    modules = {whole_key(path).rpartition(".")[0] for path in weights}
    apart = [path.split(".") for path in model.zeroed]
    return sorted(modules | {parts[-2] for parts in apart if ".".join(parts[:-2]) not in modules})


def _arrays(
    model: Model,
    trained: dict[str, NDArray[Any]],
    tuning: Tuning,
    modules: list[str],
    base: ModelFiles,
) -> dict[str, NDArray[Any]]:
    adapters, linear = tuning.adapters or {}, linear_weights(model)
    keys = peft_names.matrix_keys(adapters)
    arrays = {key: peft_names.as_pefts(path, trained[path]) for path, key in keys.items()}
    arrays |= {f"{path}.{peft_names.ROWS}": trained[f"{path}.rows"] for path in tuning.rows}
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
    has_experts = any(isinstance(layer, Stack) for layer in model.sublayers())
    is_plain = not has_experts or all(".self_attn." in path for path in adapted)
    return names if is_plain and meant == set(adapted) else adapted
