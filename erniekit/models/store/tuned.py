"""Loading a model for use, with its adapter if it has one."""

from pathlib import Path

from erniekit.models.lora import adapters_of
from erniekit.models.model import Model
from erniekit.models.store import provenance
from erniekit.models.store.adapters import load_adapter
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.loading import load_model
from erniekit.runtime import Runtime


def load_tuned(base: ModelFiles, adapter: Path | None, runtime: Runtime) -> Model:
    """The adapter stays unmerged, so it can be switched off."""
    model = load_model(base, runtime)
    if adapter:
        provenance.recorded_base(adapter)  # A later format is refused before it is misread.
        load_adapter(adapter, model)
        check_base(adapter, base)
    return model


def load_merged(base: ModelFiles, adapter: Path | None, runtime: Runtime) -> Model:
    """Merges the adapter into float32 weights, which is faster. Half precision would lose it."""
    model = load_tuned(base, adapter, runtime)
    for layer in adapters_of(model).values() if runtime.weight_dtype == "float32" else ():
        layer.merge()
    return model


def check_base(result: Path, base: ModelFiles) -> None:
    """Raise if the result is known to have been tuned from another model."""
    recorded = provenance.recorded_base(result)
    if changed := recorded and provenance.differences(recorded, base.identity):
        raise provenance.changed_base(result, base.name, changed)
