"""LoRA through `paddlenlp.peft`, stored in the files that Hugging Face's `peft` reads."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from erniekit import hub
from erniekit.config import ModelArguments
from erniekit.errors import ConfigError
from erniekit.files import read_json, write_json
from erniekit.messages import some_of
from erniekit.models.decoder import Decoder
from erniekit.models.paddlenlp_import import import_paddlenlp
from erniekit.models.store.loading import load_decoder
from erniekit.models.store.locating import ADAPTER_CONFIG, Located
from erniekit.models.store.tensors import assign, read_array, stored_shapes, to_array, write_arrays

ADAPTER_VERSION = 1
_WEIGHTS = "adapter_model.safetensors"
# `peft` warns of keys that it does not know, so the version has a file of its own.
_VERSION_FILE = "erniekit.json"
_PREFIX = "base_model.model."
_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_NOT_IMPLEMENTED = (
    *("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "layer_replication"),
    "alora_invocation_tokens",
)


def add_adapters(decoder: Decoder, settings: ModelArguments, seed: int) -> None:
    """Freeze the decoder, and put trainable adapters on its projections, in place."""
    import_paddlenlp()
    from paddlenlp.peft import LoRAConfig, LoRAModel

    paddle.seed(seed)
    LoRAModel(
        decoder,
        LoRAConfig(
            target_modules=[rf".*\.({'|'.join(_TARGETS)})"],
            r=settings.lora_rank,
            lora_alpha=_alpha(settings),
            lora_dropout=settings.lora_dropout,
            rslora=settings.rslora,
            lora_plus_scale=settings.lora_plus_scale,
            dtype=str(decoder.head_weight.dtype).removeprefix("paddle."),
        ),
    )
    decoder.eval()


def save_adapter(folder: Path, decoder: Decoder, settings: ModelArguments) -> None:
    arrays = {
        f"{_PREFIX}{name}.weight": to_array(parameter).T
        for name, parameter in decoder.named_parameters()
        if not parameter.stop_gradient
    }
    write_arrays(folder / _WEIGHTS, arrays)
    base = os.path.expanduser(settings.model_name_or_path)
    description = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": os.path.abspath(base) if os.path.isdir(base) else base,
        "r": settings.lora_rank,
        "lora_alpha": _alpha(settings),
        "lora_dropout": settings.lora_dropout,
        "use_rslora": settings.rslora,
        "target_modules": list(_TARGETS),
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, description)
    write_json(folder / _VERSION_FILE, {"format_version": ADAPTER_VERSION})


def load_merged(model: Located, dtype: str = "float32") -> Decoder:
    """The base model, with the adapter, if there is one, merged into it."""
    decoder = load_decoder(hub.model_folder(model.base), dtype)
    if model.adapter:
        _merge_adapter(decoder, model.adapter)
    return decoder


def _merge_adapter(decoder: Decoder, folder: Path) -> None:
    """Add a saved adapter's products to the decoder's weights."""
    description = read_json(folder / ADAPTER_CONFIG)
    version = read_json(folder / _VERSION_FILE) if (folder / _VERSION_FILE).is_file() else {}
    if version.get("format_version", 1) > ADAPTER_VERSION:
        raise ConfigError(f"{folder} was written by a later release. Upgrade erniekit to read it.")
    if options := [key for key in _NOT_IMPLEMENTED if description.get(key)]:
        raise ConfigError(f"{folder} uses {some_of(options)}, which is not implemented.")
    rank = description["r"]
    scale = description["lora_alpha"] / (math.sqrt(rank) if description.get("use_rslora") else rank)

    unused = stored_shapes(folder / _WEIGHTS)
    for name, weight in decoder.named_parameters():
        down, up = (f"{_PREFIX}{name.removesuffix('.weight')}.lora_{m}.weight" for m in "AB")
        if [unused.get(down), unused.get(up)] == [
            [rank, weight.shape[0]],
            [weight.shape[-1], rank],
        ]:
            first, second = (
                read_array(folder / _WEIGHTS, key).astype(np.float32) for key in (down, up)
            )
            assign(weight, to_array(weight).astype(np.float32) + scale * (first.T @ second.T))
            del unused[down], unused[up]
    if unused:
        raise ConfigError(
            f"The adapter {folder} does not fit its base model: {some_of(unused, 3)}. "
            "Use the model that it was trained on."
        )


def _alpha(settings: ModelArguments) -> Any:
    alpha = settings.lora_alpha
    if alpha == -1:
        alpha = 4 if settings.rslora else 2 * settings.lora_rank
    return int(alpha) if alpha == int(alpha) else alpha
