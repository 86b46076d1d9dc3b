"""Loading a model for use, with its adapter or checkpoint if it has one."""

from pathlib import Path
from typing import Any

import paddle
from numpy.typing import NDArray

from erniekit import distributed
from erniekit.models.layers import packed_of
from erniekit.models.lora import adapters_of, merge
from erniekit.models.model import Model
from erniekit.models.store import provenance
from erniekit.models.store.arrays import Arrays
from erniekit.models.store.base_check import check_base
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.loading import Loader, empty_model
from erniekit.models.store.peft_reading import PeftAdapter
from erniekit.models.store.resizing import with_tables
from erniekit.models.store.saved import Saved, give_values, read_checkpoint
from erniekit.models.store.tensors import to_array
from erniekit.models.token_rows import TokenRows
from erniekit.models.tuning import Tables
from erniekit.processes import host_capacity
from erniekit.runtime import Runtime


def read_saved(folder: Path, base: ModelFiles) -> Saved:
    """Reads no weights of the base, and so does not check them: see `check_base`."""
    provenance.recorded_base(folder)  # A later format is refused before it is misread.
    runtime = Runtime(device="cpu")
    if provenance.is_checkpoint(folder):
        return read_checkpoint(folder, empty_model(base, runtime))
    adapter = PeftAdapter(folder)
    files = with_tables(base, adapter.tables(Tables.of(base.shape)))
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
    is_tight = wide_bytes > host_capacity(distributed.local_size()) / 2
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
        elif isinstance(layers.get(layer), TokenRows):
            layers[layer].write_rows()
        array = to_array(parameters[path])
        parameters[path]._clear_data()
        return array

    return ((path, merged(path)) for path in parameters)


def _adapted(
    base: ModelFiles, adapter: Path | None, runtime: Runtime, vocab_size: int
) -> tuple[Model, Loader]:
    """The loader has the values that the adapter does not give."""
    saved = None
    if adapter:
        saved = read_saved(adapter, base)
        check_base(adapter, base)
    files = _fitted(base, saved, vocab_size)
    model = empty_model(files, runtime)
    loader = Loader(files, model)
    if saved:
        saved.tuning.apply(model)
        loader.skip(give_values(model, files, saved))
    return model, loader


def _fitted(base: ModelFiles, saved: Saved | None, vocab_size: int) -> ModelFiles:
    size, is_tied = saved.tuning.tables if saved else Tables.of(base.shape)
    return with_tables(base, Tables(max(size, vocab_size), is_tied))
