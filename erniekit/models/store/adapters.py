"""Adapters in the files that Hugging Face's `peft` reads."""

from pathlib import Path

from erniekit.errors import ConfigError
from erniekit.files import read_json, write_json
from erniekit.hubs.names import HubName
from erniekit.messages import some_of
from erniekit.models.lora import LoRA, adapters_of, add_adapters
from erniekit.models.model import Model
from erniekit.models.store.arrays import Arrays, read_array, stored_shapes, write_arrays
from erniekit.models.store.locating import ADAPTER_CONFIG, ADAPTER_WEIGHTS, lasting
from erniekit.models.store.tensors import assign

_NOT_IMPLEMENTED = (
    *("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "layer_replication"),
    "alora_invocation_tokens",
)


def save_adapter(folder: Path, model: Model, matrices: Arrays, lora: LoRA, base: str) -> None:
    arrays = {_key(path): matrix.T for path, matrix in matrices}
    write_arrays(folder / ADAPTER_WEIGHTS, arrays)
    on_hub = HubName.parse(base)
    description = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": on_hub.repository if on_hub else lasting(base),
        **({"revision": on_hub.revision} if on_hub and on_hub.revision else {}),
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rank_stabilised,
        "target_modules": _target_modules(model),
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, description)


def load_adapter(folder: Path, model: Model) -> None:
    """Put a saved adapter on the model, unmerged."""
    description = read_json(folder / ADAPTER_CONFIG)
    if options := [key for key in _NOT_IMPLEMENTED if description.get(key)]:
        raise ConfigError(f"{folder} uses {some_of(options)}, which is not implemented.")
    lora = LoRA(
        rank=description["r"],
        alpha=description["lora_alpha"],
        rank_stabilised=bool(description.get("use_rslora")),
    )
    shapes = stored_shapes(folder / ADAPTER_WEIGHTS)
    add_adapters(model, lora, [p for p in model.lora_targets() if _key(f"{p}.lora_A") in shapes])
    matrices = {_key(path): matrix for path, matrix in model.trained_parameters().items()}
    wanted = {key: matrix.shape[::-1] for key, matrix in matrices.items()}
    if misfits := [key for key in shapes | wanted if shapes.get(key) != wanted.get(key)]:
        raise ConfigError(
            f"The adapter {folder} does not fit its base model: {some_of(misfits, 3)}. "
            "Use the model that it was trained on."
        )
    for key, matrix in matrices.items():
        assign(matrix, read_array(folder / ADAPTER_WEIGHTS, key).T)


def _target_modules(model: Model) -> list[str]:
    """`peft` adapts every layer whose path ends in one of these."""
    adapted = adapters_of(model)
    names = list(dict.fromkeys(path.rpartition(".")[2] for path in adapted))
    meant = {path for path, _ in model.named_sublayers() if path.rpartition(".")[2] in names}
    return names if meant == adapted.keys() else list(adapted)


def _key(path: str) -> str:
    return f"base_model.model.{path}.weight"
