"""What an adapter or a checkpoint holds, and the way of its values into a model."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.checkpoint import provenance
from erniekit.checkpoint.loading import assign
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.config import ModelArguments
from erniekit.config.validators import Mark, marked
from erniekit.errors import ConfigError
from erniekit.hub import CHECKPOINT_STATE
from erniekit.models.model import Model
from erniekit.models.safetensors_io import read_array, stored_shapes
from erniekit.models.tensor_refs import resized
from erniekit.models.trainable import TrainableSpec
from erniekit.utils.files import read_json


class TunedWeights(NamedTuple):
    folder: Path
    tuning: TrainableSpec
    #: By the path of a trained parameter, what reads its values, as Paddle holds them.
    values: Mapping[str, Callable[[], NDArray[Any]]]


def read_checkpoint(folder: Path, base: Model) -> TunedWeights:
    """`base` is empty, and is of no use afterwards."""
    state = read_json(folder / CHECKPOINT_STATE)
    if "tuning" in state:
        tuning = TrainableSpec.from_state(state["tuning"])
    else:
        settings = state["settings"]
        if not settings.get("moe_use_aux_free", True):
            base.drop_corrections()
        fixed = marked(Mark.FIXED, ModelArguments).keys() & settings.keys()
        tuning = TrainableSpec.chosen(
            base, ModelArguments(**{key: settings[key] for key in fixed}), None
        )
    file = folder / provenance.CHECKPOINT_WEIGHTS
    values = {path: partial(read_array, file, path) for path in stored_shapes(file)}
    return TunedWeights(folder, tuning, values)


def give_values(model: Model, files: ModelFiles, saved: TunedWeights | None) -> set[str]:
    """To the trained parameters that do not start as the base or a new adapter has them.

    Returns their paths.
    """
    trained, values = model.trained_parameters(), dict(saved.values if saved else {})
    layers = dict(model.named_sublayers())
    for path in model.tables():
        table = partial(_table, path, files, saved)
        if f"{path}.rows" in trained:
            values[f"{path}.rows"] = partial(table, layers[path].ids)
        elif values.pop(f"{path}.rows", None) or f"{path}.weight" in values:
            values[f"{path}.weight"] = table
    for path, read in values.items():
        if path not in trained or list((array := read()).shape) != trained[path].shape:
            raise ConfigError(
                f"{saved and saved.folder} does not fit its base. Use the model that it was "
                "trained on."
            )
        assign(trained[path], array)
    return set(values)


def _table(
    path: str, files: ModelFiles, saved: TunedWeights | None, ids: tuple[int, ...] | None = None
) -> NDArray[Any]:
    """All of its rows, or those of some tokens."""
    values = saved.values if saved else {}
    read = values.get(f"{path}.weight") or files.stored[f"{path}.weight"].upright
    table = resized(read(), files.shape.vocab_size)
    wanted = range(len(table)) if ids is None else ids
    if ids is not None:
        table = table[list(ids)]
    if saved and path in saved.tuning.rows:
        table = table.astype(np.float32)
        table[np.searchsorted(wanted, saved.tuning.rows[path])] = values[f"{path}.rows"]()
    return table
