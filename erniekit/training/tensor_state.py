"""Weights and optimizer state by layer path, to and from rank 0, one tensor at a time.

Only rank 0 touches the disk, since `output_dir` may be local to its node. The files hold whole
tensors, so they serve any sharding and any number of ranks.
"""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from erniekit import distributed
from erniekit.errors import ConfigError
from erniekit.messages import some_of
from erniekit.models.store.arrays import Arrays, Form, read_array, stored_shapes, stream_arrays
from erniekit.models.store.tensors import assign, to_array
from erniekit.ops.kernels import dtype_of
from erniekit.training.optimizer import POWERS
from erniekit.training.sharding.unsharded import Unsharded


def gathered_tensors(sharding: Unsharded) -> Arrays:
    """All of a checkpoint's, for `write_tensors`."""
    yield from sharding.whole_weights()
    for kind in sharding.adamw.kinds:
        for path, shape in _shapes(sharding, kind).items():
            if kind == "master_weights" and dtype_of(sharding.parameters[path]) == "float32":
                yield path, sharding.whole_weight(path)  # It is its own master.
            else:
                yield path, sharding.whole_state(path, kind, shape)


def write_tensors(folder: Path, sharding: Unsharded, tensors: Arrays) -> None:
    for kind in ("weights", *sharding.adamw.kinds):
        forms = {
            path: Form(
                shape, dtype_of(sharding.parameters[path]) if kind == "weights" else "float32"
            )
            for path, shape in _shapes(sharding, kind).items()
        }
        stream_arrays({_file(folder, kind): forms}, islice(tensors, len(forms)))


def load_tensors(folder: Path, sharding: Unsharded) -> None:
    """Every rank calls this. Only rank 0 reads `folder`."""
    # Master weights are the same values before rounding. A run in float32 has none.
    masters = _file(folder, "master_weights")
    exact = masters if masters.exists() else _file(folder, "weights")
    files = {
        kind: exact if kind.endswith("weights") else _file(folder, kind)
        for kind in ("weights", *sharding.adamw.kinds)
    }
    for kind, file in files.items() if distributed.rank() == 0 else ():
        stored, shapes = stored_shapes(file), _shapes(sharding, kind)
        if misfits := [path for path in shapes if stored.get(path) != shapes[path]]:
            raise ConfigError(f"{file} does not fit this model: {some_of(misfits, 3)}.")
    distributed.exchange(None)  # The others hear of a misfit here, and not in a collective.
    for kind, file in files.items():
        for path, shape in _shapes(sharding, kind).items():
            values = _from_first_rank(file, path, shape)
            is_weight = kind == "weights"
            own = sharding.weight(path) if is_weight else sharding.optimizer_state(path).get(kind)
            if own is not None:
                assign(own, values if kind in POWERS else sharding.own_part(path, values))


def _from_first_rank(file: Path, name: str, shape: list[int]) -> NDArray[Any]:
    if distributed.world_size() == 1:
        return read_array(file, name)
    values = (
        paddle.to_tensor(read_array(file, name).astype(np.float32, copy=False))
        if distributed.rank() == 0
        else paddle.zeros(shape, "float32")
    )
    paddle.distributed.broadcast(values, 0)
    return to_array(values)


def _shapes(sharding: Unsharded, kind: str) -> dict[str, list[int]]:
    return {path: [1] if kind in POWERS else [*p.shape] for path, p in sharding.parameters.items()}


def _file(folder: Path, kind: str) -> Path:
    return folder / f"{kind}.safetensors"
