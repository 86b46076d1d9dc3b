"""Loading a model for use, with its adapter or checkpoint if it has one."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import paddle
from numpy.typing import NDArray

from erniekit import distributed
from erniekit.config import ModelArguments
from erniekit.config.section import Mark, marked
from erniekit.errors import ConfigError
from erniekit.files import read_json
from erniekit.models.layers import packed_of
from erniekit.models.lora import LoRA, adapters_of, add_adapters, merge
from erniekit.models.model import Model
from erniekit.models.store import provenance
from erniekit.models.store.adapters import load_adapter
from erniekit.models.store.arrays import Arrays, read_array, stored_shapes
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.loading import Loader, empty_model
from erniekit.models.store.tensors import assign, to_array
from erniekit.processes import host_capacity
from erniekit.runtime import Runtime


def load_tuned(base: ModelFiles, adapter: Path | None, runtime: Runtime) -> Model:
    """The adapter stays unmerged, so it can be switched off."""
    model = empty_model(base, runtime)
    loader = Loader(base, model)
    _adapt(model, loader, base, adapter)
    for parameter in model.parameters():
        parameter.stop_gradient = True
    loader.quantise(runtime.quantisation)
    # In float32 it answers faster, where there is room for that.
    wide_bytes = 4 * sum(int(parameter.size) for parameter in model.parameters())
    if runtime.device == "cpu" and wide_bytes > host_capacity(distributed.local_size()) / 2:
        loader.keep_narrow()
    loader.fill_all()
    return model


def load_merged(base: ModelFiles, adapter: Path | None, runtime: Runtime) -> Model:
    """Merges the adapter into float32 weights, which is faster. Half precision would lose it."""
    model = load_tuned(base, adapter, runtime)
    for layer in adapters_of(model).values():
        if layer.weight.dtype == paddle.float32 and not packed_of(layer.weight):
            merge(layer)
    return model


def merged_weights(base: ModelFiles, adapter: Path | None, runtime: Runtime) -> Arrays:
    """`runtime` is in float32. Of the base, only one tensor is held at a time."""
    model = empty_model(base, runtime)
    loader, parameters = Loader(base, model), dict(model.named_parameters())
    _adapt(model, loader, base, adapter)
    adapted = {f"{path}.weight": layer for path, layer in adapters_of(model).items()}

    def merged(path: str) -> NDArray[Any]:
        loader.fill(parameters[path])
        if path in adapted:
            merge(adapted[path])
        array = to_array(parameters[path])
        parameters[path]._clear_data()
        return array

    return ((path, merged(path)) for path in parameters)


def _adapt(model: Model, loader: Loader, base: ModelFiles, adapter: Path | None) -> None:
    if not adapter:
        return
    provenance.recorded_base(adapter)  # A later format is refused before it is misread.
    if provenance.is_checkpoint(adapter):
        check_base(adapter, base)
        loader.skip(_load_checkpoint(adapter, model))
    else:
        load_adapter(adapter, model)
        check_base(adapter, base)


def _load_checkpoint(folder: Path, model: Model) -> Collection[str]:
    """Returns the paths of the parameters that it has."""
    settings = read_json(folder / provenance.CHECKPOINT_STATE)["settings"]
    shape = {key: settings[key] for key in marked(Mark.FIXED, ModelArguments) if key in settings}
    tuning = ModelArguments(**shape)
    model.freeze(tuning.freeze_config)
    if not settings.get("moe_use_aux_free", True):
        model.drop_corrections()
    if lora := LoRA.of(tuning):
        add_adapters(model, dict.fromkeys(model.lora_targets(lora.targets), lora))
    file, trained = folder / provenance.CHECKPOINT_WEIGHTS, model.trained_parameters()
    if stored_shapes(file) != {path: parameter.shape for path, parameter in trained.items()}:
        raise ConfigError(f"{folder} does not fit its base. Use the model that it was trained on.")
    for path, parameter in trained.items():
        assign(parameter, read_array(file, path))
    return trained.keys()


def check_base(result: Path, base: ModelFiles) -> None:
    """Raise if the result is known to have been tuned from another model."""
    recorded = provenance.recorded_base(result)
    if changed := recorded and provenance.differences(recorded, base.identity):
        raise provenance.changed_base(result, base.name, changed)
