"""Weights and optimizer state by layer path, to and from rank 0.

Only rank 0 touches the disk, since `output_dir` may be local to its node. A sharded optimizer
holds each parameter's state whole on some rank, so the same files serve any number of ranks.
"""

from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from erniekit import distributed
from erniekit.errors import ConfigError
from erniekit.messages import some_of
from erniekit.models.store.arrays import read_array, stored_shapes, write_arrays
from erniekit.models.store.tensors import assign, to_array

_ACCUMULATORS = ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")
_KINDS = ("weights", "master_weights", *_ACCUMULATORS)

#: Kind -> layer path -> tensor.
State = dict[str, dict[str, Tensor]]


def save_tensors(folder: Path | None, state: State) -> None:
    """Every rank calls this. `folder` is None on all but rank 0."""
    # One exchange for all kinds, since each takes a fraction of a second.
    ranks = distributed.exchange(
        {kind: {name: tensor.shape for name, tensor in own.items()} for kind, own in state.items()}
    )
    for kind, own in state.items():
        held, arrays = [shapes[kind] for shapes in ranks], {}
        for name in sorted(set().union(*held)):
            owner = next(rank for rank, shapes in enumerate(held) if name in shapes)
            tensor = own.get(name)
            if owner:
                values = np.zeros(held[owner][name]) if tensor is None else to_array(tensor)
                tensor = _broadcast(values, owner)
            if folder:
                arrays[name] = to_array(tensor)
        if folder and arrays:
            write_arrays(folder / f"{kind}.safetensors", arrays)


def load_tensors(folder: Path, state: State) -> None:
    """Every rank calls this. Only rank 0 reads `folder`."""
    first = distributed.rank() == 0
    for kind, own in state.items():
        path = folder / f"{kind}.safetensors"
        if kind == "master_weights" and not path.exists():  # Saved in float32.
            path = folder / "weights.safetensors"
        shapes = distributed.exchange(stored_shapes(path) if first else None)[0]
        if misfits := [name for name, tensor in own.items() if shapes.get(name) != tensor.shape]:
            raise ConfigError(f"{path} does not fit this model: {some_of(misfits, 3)}.")
        if kind == "weights" and (folder / "master_weights.safetensors").exists():
            path = folder / "master_weights.safetensors"  # The same values, before rounding.
        for name, shape in shapes.items():
            values = read_array(path, name) if first else np.zeros(shape, np.float32)
            if distributed.world_size() > 1:
                values = to_array(_broadcast(values, 0))
            if name in own:
                assign(own[name], values)


def _broadcast(values: Any, source: int) -> Tensor:
    tensor = paddle.to_tensor(values.astype(np.float32))
    paddle.distributed.broadcast(tensor, source)
    return tensor


def state_of(
    parameters: dict[str, Tensor], optimizer: Any, owned_parameters: list[Tensor]
) -> State:
    """This rank's tensors. The optimizer's own keys are generated names, which shift."""
    # It makes its state on the first step. After a resume, that is too late.
    block = paddle.base.framework.default_main_program().global_block()
    optimizer._create_accumulators(block, owned_parameters)
    owned = {parameter.name for parameter in owned_parameters}
    state: State = {kind: {} for kind in _KINDS}
    state["weights"] = parameters
    for path, parameter in parameters.items():
        if parameter.name in owned:
            if parameter.name in optimizer._master_weights:
                state["master_weights"][path] = optimizer._master_weights[parameter.name]
            for kind in _ACCUMULATORS:
                state[kind][path] = optimizer._get_accumulator_master(kind, parameter)
    return state
