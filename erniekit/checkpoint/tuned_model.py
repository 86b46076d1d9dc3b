"""Load a tuned model: its base, checked to be the right one, with an adapter or a checkpoint."""

import contextlib
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle
from numpy.typing import NDArray

from erniekit import hub
from erniekit.checkpoint import provenance
from erniekit.checkpoint.loading import WeightLoader, empty_model, to_array
from erniekit.checkpoint.model_files import ModelFiles, with_tables
from erniekit.checkpoint.peft import PeftAdapter
from erniekit.checkpoint.provenance import lasting
from erniekit.checkpoint.tuned_weights import TunedWeights, give_values, read_checkpoint
from erniekit.config.runtime import Runtime
from erniekit.errors import ConfigError
from erniekit.hub import ADAPTER_CONFIG, HubName
from erniekit.models.layers import packed_of
from erniekit.models.lora import adapters_of, merge
from erniekit.models.model import Model
from erniekit.models.safetensors_io import Arrays
from erniekit.models.trainable import EmbeddingSpec, TrainableTokens
from erniekit.utils.files import read_json
from erniekit.utils.process import host_capacity
from erniekit.utils.text import printable

# WAS-MODULE-DOC Whether an adapter or a result is being used with the model that it was tuned
# from.


def check_base(result: Path, base: ModelFiles) -> None:
    """Raise if the result was tuned from another model, by whatever is recorded of that."""
    state = provenance.earliest_record(result)
    if recorded := provenance.recorded_base(result) or state.get("model"):
        changed = provenance.differences(recorded, base.identity)
    elif state:
        changed = ["weights"] * (state["model_digest"] != base.short_digest())
    else:
        return _check_named_base(result, base) if (result / ADAPTER_CONFIG).is_file() else None
    if changed:
        raise provenance.changed_base(result, base.name, changed)


def _check_named_base(adapter: Path, base: ModelFiles) -> None:
    """An adapter of `peft` has only its base's name."""
    named = read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path") or ""
    theirs, ours = HubName.parse(named), HubName.parse(base.name)
    if theirs and ours:  # Mirrors, and copies that `bitsandbytes` quantised, have the same model.
        is_another = _model_name(theirs) != _model_name(ours)
    elif lasting(named) != lasting(base.name) and (identity := _identity_at_hand(named)):
        is_another = bool(provenance.differences(identity, base.identity))
    else:
        is_another = False
        logging.getLogger("erniekit").warning(
            "%s",
            printable(
                f"{adapter} records nothing of its base but the name {named!r}, so {base.name} "
                "cannot be checked against it."
            ),
        )
    if is_another:
        raise ConfigError(
            f"{adapter} was tuned from {named}, and {base.name} is another model. Name that one in "
            "model_name_or_path. To use this one all the same, put it into "
            f"base_model_name_or_path in {adapter / ADAPTER_CONFIG}."
        )


def _identity_at_hand(name: str) -> Mapping[str, Any] | None:
    """Of a model in a folder or in a hub's cache. Nothing is fetched for this check."""
    on_hub = HubName.parse(name)
    folder = hub.hub_of(on_hub).cached() if on_hub else name
    if folder and os.path.isdir(folder):
        with contextlib.suppress(ConfigError):
            return ModelFiles(str(folder)).identity
    return None


def _model_name(name: HubName) -> str:
    return re.sub(r"(-unsloth)?-bnb-\dbit$|^meta-", "", name.repository.rpartition("/")[2].lower())


# WAS-MODULE-DOC Loading a model for use, with its adapter or checkpoint if it has one.


def read_saved(folder: Path, base: ModelFiles) -> TunedWeights:
    """Reads no weights of the base, and so does not check them: see `check_base`."""
    provenance.recorded_base(folder)  # A later format is refused before it is misread.
    runtime = Runtime(device="cpu")
    if provenance.is_checkpoint(folder):
        return read_checkpoint(folder, empty_model(base, runtime))
    adapter = PeftAdapter(folder)
    files = with_tables(base, adapter.tables(EmbeddingSpec.of(base.shape)))
    return adapter.saved(files, empty_model(files, runtime))


def tuned_files(base: ModelFiles, adapter: Path | None, vocab_size: int = 0) -> ModelFiles:
    """With the vocabulary and head that `load_tuned` gives it."""
    return _fitted(base, read_saved(adapter, base) if adapter else None, vocab_size)


def load_tuned(
    base: ModelFiles, adapter: Path | None, runtime: Runtime, vocab_size: int = 0
) -> Model:
    """The adapter stays unmerged. A vocabulary below `vocab_size` grows as it would in a run."""
    model, loader = _adapted(base, adapter, runtime, vocab_size)
    # Products in float32 are faster on float32 weights, where there is room for those.
    wide_bytes = 4 * sum(int(parameter.size) for parameter in model.parameters())
    is_tight = wide_bytes > host_capacity(runtime.dims.local_size) / 2
    narrows = runtime.device == "cpu" and (is_tight or runtime.compute_dtype == "bfloat16")
    for parameter in model.parameters() if narrows or runtime.quantisation else ():
        parameter.stop_gradient = True
    if narrows:
        loader.keep_narrow(runtime.compute_dtype)
    loader.quantise(runtime.quantisation)
    loader.fill_all()
    if model.head.weight.stop_gradient:
        model.ops.keep_head(model.head.weight)
    return model


def load_merged(
    base: ModelFiles, adapter: Path | None, runtime: Runtime, vocab_size: int = 0
) -> Model:
    """Merges the adapter into float32 weights, which is faster. Half precision would lose it."""
    model = load_tuned(base, adapter, runtime, vocab_size)
    for layer in adapters_of(model).values() if runtime.compute_dtype == "float32" else ():
        if layer.weight.dtype == paddle.float32 and not packed_of(layer.weight):
            merge(layer)
    return model


def merged_weights(base: ModelFiles, adapter: Path | None, runtime: Runtime) -> Arrays:
    """`runtime` is in float32. Of the base, only one tensor is held at a time."""
    model, loader = _adapted(base, adapter, runtime, 0)
    layers, adapters = dict(model.named_sublayers()), adapters_of(model)
    of_tuning = (".lora_A", ".lora_B", ".rows")
    parameters = {path: p for path, p in model.named_parameters() if not path.endswith(of_tuning)}

    def merged(path: str) -> NDArray[Any]:
        loader.fill(parameters[path])
        if (layer := path.removesuffix(".weight")) in adapters:
            merge(adapters[layer])
        elif isinstance(layers.get(layer), TrainableTokens):
            layers[layer].write_rows()
        array = to_array(parameters[path])
        parameters[path]._clear_data()
        return array

    return ((path, merged(path)) for path in parameters)


def _adapted(
    base: ModelFiles, adapter: Path | None, runtime: Runtime, vocab_size: int
) -> tuple[Model, WeightLoader]:
    """The loader has the values that the adapter does not give."""
    saved = None
    if adapter:
        saved = read_saved(adapter, base)
        check_base(adapter, base)
    files = _fitted(base, saved, vocab_size)
    model = empty_model(files, runtime)
    loader = WeightLoader(files, model)
    if saved:
        saved.tuning.apply(model)
        loader.skip(give_values(model, files, saved))
    return model, loader


def _fitted(base: ModelFiles, saved: TunedWeights | None, vocab_size: int) -> ModelFiles:
    size, is_tied = saved.tuning.tables if saved else EmbeddingSpec.of(base.shape)
    return with_tables(base, EmbeddingSpec(max(size, vocab_size), is_tied))
