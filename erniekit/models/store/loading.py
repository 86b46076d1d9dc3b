"""Loading a model from its files, one tensor at a time."""

import paddle
from paddle import nn

from erniekit.errors import ConfigError
from erniekit.messages import some_of
from erniekit.models.model import Model
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.tensors import assign
from erniekit.ops.choice import choose_ops
from erniekit.runtime import Runtime


def load_model(files: ModelFiles, runtime: Runtime) -> Model:
    """On the current device, which is the runtime's."""
    ops = choose_ops(runtime.device, runtime.compute_dtype, files.shape.head_dim)
    default_dtype = paddle.get_default_dtype()
    paddle.set_default_dtype(runtime.weight_dtype)
    try:
        model = files.family.build(files.shape, ops)
    finally:
        paddle.set_default_dtype(default_dtype)
    parameters, stored, linear = dict(model.named_parameters()), files.stored, linear_weights(model)
    transposed = {path for path, entry in stored.items() if entry.flipped != (path in linear)}

    problems = {
        "lacks": [path for path in parameters if path not in stored],
        "has the unexpected": [entry.name for p, entry in stored.items() if p not in parameters],
        "has the wrong shape for": [
            path
            for path, entry in stored.items()
            if path in parameters
            and entry.shape[:: -1 if path in transposed else 1] != parameters[path].shape
        ],
    }
    if found := [f"{problem} {some_of(names)}" for problem, names in problems.items() if names]:
        raise ConfigError(
            f"The weights in {files.folder} do not fit its config.json: it {'; it '.join(found)}. "
            "Fetch the model again, or use one of a supported architecture."
        )
    for path, parameter in parameters.items():
        assign(parameter, files.read(path).T if path in transposed else files.read(path))
    model.eval()
    return model


def linear_weights(model: Model) -> set[str]:
    """Paddle holds these as [in, out], and `transformers` stores them as [out, in]."""
    layers = model.named_sublayers()
    return {f"{path}.weight" for path, layer in layers if isinstance(layer, nn.Linear)}
