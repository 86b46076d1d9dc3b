"""Loading a model for use, with its adapter if it has one."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from erniekit.models.lora import adapters_of
from erniekit.models.model import Model
from erniekit.models.store import provenance
from erniekit.models.store.adapters import load_adapter
from erniekit.models.store.arrays import Arrays
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.loading import Loader, empty_model, load_model
from erniekit.models.store.tensors import to_array
from erniekit.runtime import Runtime


def load_tuned(base: ModelFiles, adapter: Path | None, runtime: Runtime) -> Model:
    """The adapter stays unmerged, so it can be switched off."""
    model = load_model(base, runtime)
    _adapt(model, base, adapter)
    return model


def load_merged(base: ModelFiles, adapter: Path | None, runtime: Runtime) -> Model:
    """Merges the adapter into float32 weights, which is faster. Half precision would lose it."""
    model = load_tuned(base, adapter, runtime)
    for layer in adapters_of(model).values() if runtime.weight_dtype == "float32" else ():
        layer.merge()
    return model


def merged_weights(base: ModelFiles, adapter: Path | None) -> Arrays:
    """In float32, on the CPU. Only the adapter and one of the base's tensors are held at a time."""
    model = empty_model(base, Runtime(device="cpu"))
    loader, parameters = Loader(base, model), dict(model.named_parameters())
    _adapt(model, base, adapter)
    adapted = {f"{path}.weight": layer for path, layer in adapters_of(model).items()}

    def merged(path: str) -> NDArray[Any]:
        loader.fill(parameters[path])
        if path in adapted:
            adapted[path].merge()
        array = to_array(parameters[path])
        parameters[path]._clear_data()
        return array

    return ((path, merged(path)) for path in parameters)


def _adapt(model: Model, base: ModelFiles, adapter: Path | None) -> None:
    if adapter:
        provenance.recorded_base(adapter)  # A later format is refused before it is misread.
        load_adapter(adapter, model)
        check_base(adapter, base)


def check_base(result: Path, base: ModelFiles) -> None:
    """Raise if the result is known to have been tuned from another model."""
    recorded = provenance.recorded_base(result)
    if changed := recorded and provenance.differences(recorded, base.identity):
        raise provenance.changed_base(result, base.name, changed)
