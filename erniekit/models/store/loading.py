"""Loading a model from its files, one tensor at a time."""

import contextlib
from collections.abc import Collection, Iterator

import paddle
from paddle import Tensor, nn

from erniekit.errors import ConfigError
from erniekit.messages import some_of
from erniekit.models.model import Model
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.tensors import assign
from erniekit.ops.choice import choose_ops
from erniekit.runtime import Runtime


def empty_model(files: ModelFiles, runtime: Runtime) -> Model:
    """Its parameters have their shapes and types, and no memory."""
    with unfilled(runtime.weight_dtype):
        model = files.family.build(files.shape, choose_ops(runtime, files.shape.head_dim))
    model.recomputes = runtime.recompute
    model.eval()
    return model


@contextlib.contextmanager
def unfilled(dtype: str) -> Iterator[None]:
    """Parameters that are made meanwhile have this type, and no memory."""
    default_dtype = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        with paddle.LazyGuard():
            yield
    finally:
        paddle.set_default_dtype(default_dtype)


class Loader:
    """Gives an empty model's parameters their values."""

    def __init__(self, files: ModelFiles, model: Model) -> None:
        self._files, self._parameters = files, dict(model.named_parameters())
        self._unfilled = {parameter.name: path for path, parameter in self._parameters.items()}
        linear = linear_weights(model)
        self._transposed = {
            p for p, entry in files.stored.items() if entry.flipped != (p in linear)
        }
        self._check_fit()

    def skip(self, paths: Collection[str]) -> None:
        """These have their values from elsewhere."""
        self._unfilled = {name: path for name, path in self._unfilled.items() if path not in paths}

    def fill(self, parameter: Tensor) -> None:
        """Does nothing for one that is filled already, or is not the base's."""
        if path := self._unfilled.pop(parameter.name, None):
            array = self._files.read(path)
            assign(parameter, array.T if path in self._transposed else array)

    def fill_all(self) -> None:
        # The host holds a few copies of the tensor on its way, so the largest go first.
        for parameter in sorted(self._parameters.values(), key=lambda p: -int(p.size)):
            self.fill(parameter)

    def _check_fit(self) -> None:
        parameters, stored = self._parameters, self._files.stored
        problems = {
            "lacks": [path for path in parameters if path not in stored],
            "has the unexpected": [e.name for path, e in stored.items() if path not in parameters],
            "has the wrong shape for": [
                path
                for path, entry in stored.items()
                if path in parameters
                and entry.shape[:: -1 if path in self._transposed else 1] != parameters[path].shape
            ],
        }
        if found := [f"{problem} {some_of(names)}" for problem, names in problems.items() if names]:
            raise ConfigError(
                f"The weights in {self._files.folder} do not fit its config.json: it "
                f"{'; it '.join(found)}. Fetch the model again, or use one of a supported "
                "architecture."
            )


def linear_weights(model: Model) -> set[str]:
    """Paddle holds these as [in, out], and `transformers` stores them as [out, in]."""
    layers = model.named_sublayers()
    return {f"{path}.weight" for path, layer in layers if isinstance(layer, nn.Linear)}
