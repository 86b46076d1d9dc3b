"""Build a model on its device's back end, and load its weights one tensor at a time."""

import contextlib
from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, nn

from erniekit.checkpoint.model_files import ModelFiles
from erniekit.config.runtime import Runtime
from erniekit.models.layers import GroupedLinear, Linear, set_quantized
from erniekit.models.model import Model
from erniekit.models.safetensors_io import view_as_bfloat16
from erniekit.ops.cpu.arrays import dithered
from erniekit.ops.cpu.backend import OneDnnOps
from erniekit.ops.cpu.portable import PortableCpuOps
from erniekit.ops.fused import FusedOps, dtype_name, fused_kernels
from erniekit.ops.quantization import QUANTIZED_TYPES, QuantizedWeight
from erniekit.ops.reference import Ops
from erniekit.utils.cpu import AVX2, has_instructions
from erniekit.utils.text import some_of

#: Upcasting slows generation down, so a dense model with fewer weights is held in float32.
MIN_BF16_WEIGHTS = 1 << 27


def to_array(tensor: Tensor) -> NDArray[Any]:
    return view_as_bfloat16(tensor.numpy())


def assign(tensor: Tensor, array: NDArray[Any], dtype: str | None = None) -> None:
    """Copy an array into a tensor's own memory, by default in the tensor's dtype.

    A tensor without memory is allocated on the current device.
    """
    assert list(array.shape) == tensor.shape
    array = array.astype(dtype or dtype_name(tensor), order="C", copy=False)
    is_on_host = tensor._is_initialized() and tensor.place.is_cpu_place()
    tensor.get_tensor().set(
        array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array,
        paddle.CPUPlace() if is_on_host else paddle.framework._current_expected_place(),
    )


def choose_ops(runtime: Runtime) -> Ops:
    """Return the back end for a device. A model gets one as it is built, and keeps it."""
    if runtime.device == "cpu":
        return OneDnnOps(runtime.compute_dtype) if has_instructions(AVX2) else PortableCpuOps()
    return FusedOps(fused_kernels(runtime), runtime.compute_dtype)


def empty_model(files: ModelFiles, runtime: Runtime) -> Model:
    """Build a model whose parameters have their shapes and dtypes, and no memory."""
    with empty_init(runtime.weight_dtype):
        model = files.family.build(files.config, choose_ops(runtime))
    model.gradient_checkpointing = runtime.recompute
    if not runtime.use_correction_bias:
        model.drop_corrections()
    model.eval()
    return model


@contextlib.contextmanager
def empty_init(dtype: str) -> Iterator[None]:
    """Give the parameters that are created in this context this dtype, and no memory."""
    default_dtype = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        with paddle.LazyGuard():
            yield
    finally:
        paddle.set_default_dtype(default_dtype)


class WeightLoader:
    """Gives an empty model's parameters their values."""

    def __init__(self, files: ModelFiles, model: Model) -> None:
        self._files, self._model = files, model
        self._parameters = dict(model.named_parameters())
        self._linear = linear_weights(model)
        self._unfilled = {parameter.name: path for path, parameter in self._parameters.items()}
        self._bf16_names: set[str] = set()
        self._rounds_to_bf16 = False
        self._quantized_types: dict[str, type[QuantizedWeight]] = {}
        self._check_fit()

    def skip(self, paths: Collection[str]) -> None:
        """Leave out the parameters at these paths, which get their values from elsewhere."""
        self._unfilled = {name: path for name, path in self._unfilled.items() if path not in paths}

    def keep_frozen_in_bf16(self, compute_dtype: str) -> None:
        """On the CPU, hold frozen layers in bf16 if they are stored or multiplied in it."""
        self._rounds_to_bf16 = compute_dtype == "bfloat16"
        weights = bf16_candidates(self._model, compute_dtype)
        self._bf16_names = {weight.name for weight in weights if weight.stop_gradient}

    def quantise(self, kind: str | None) -> None:
        """Quantise the frozen projections as they load. `kind` is a `compute_type`, or None."""
        frozen = (weight.name for weight in self._model.projections() if weight.stop_gradient)
        self._quantized_types = dict.fromkeys(frozen, QUANTIZED_TYPES[kind]) if kind else {}

    def fill(self, parameter: Tensor) -> None:
        """Load one parameter, unless it is filled already or is not the base model's."""
        path = self._unfilled.pop(parameter.name, None)
        if not path:
            return
        array = initial_values(self._files, self._model, path)
        if quantized_type := self._quantized_types.get(parameter.name):
            set_quantized(parameter, quantized_type(array.reshape(-1, array.shape[-1])))
            return
        if path in self._linear:
            array = array.T
        may_be_bf16 = parameter.name in self._bf16_names
        if may_be_bf16 and self._rounds_to_bf16 and array.dtype != "bfloat16":
            # Adding a threshold to some NaNs' bits would make numbers of them.
            array = dithered(np.where(np.isnan(array), np.nan, array).astype(np.float32, "C"))
        assign(parameter, array, "bfloat16" if may_be_bf16 and array.dtype == "bfloat16" else None)

    def fill_all(self) -> None:
        # The host holds a few copies of the tensor on its way, so the largest go first.
        for parameter in sorted(self._parameters.values(), key=lambda p: -int(p.size)):
            self.fill(parameter)

    def _check_fit(self) -> None:
        """Raise if the files' tensors are not exactly the model's parameters."""
        parameters, stored = self._parameters, self._files.weights
        known = stored.keys() | self._model.zeroed
        problems = {
            "lacks": [path for path in parameters if path not in known],
            "has the unexpected": [e.name for path, e in stored.items() if path not in parameters],
            "has the wrong shape for": [
                path
                for path, entry in stored.items()
                if path in parameters
                and entry.hf_shape[:: -1 if path in self._linear else 1] != parameters[path].shape
            ],
        }
        if found := [f"{problem} {some_of(names)}" for problem, names in problems.items() if names]:
            raise self._files.mismatch_error(*found)


def initial_values(files: ModelFiles, model: Model, path: str) -> NDArray[Any]:
    """Return a parameter's values in the base model, in the layout of `transformers`."""
    if path in model.zeroed:
        return np.zeros(attrgetter(path)(model).shape, np.float32)
    return files.weights[path].read_hf()


def bf16_candidates(model: Model, compute_dtype: str) -> list[Tensor]:
    """Return the weights that the CPU would hold in bf16 while they are frozen."""
    layers = model.sublayers()
    weights = [layer.weight for layer in layers if isinstance(layer, Linear | GroupedLinear)]
    has_experts = any(isinstance(layer, GroupedLinear) for layer in layers)
    is_large = sum(int(weight.size) for weight in weights) >= MIN_BF16_WEIGHTS
    return weights if has_experts or is_large or compute_dtype == "bfloat16" else []


def linear_weights(model: Model) -> set[str]:
    """Return the paths of weights that are [in, out] in Paddle and [out, in] in `transformers`."""
    layers = model.named_sublayers()
    return {f"{path}.weight" for path, layer in layers if isinstance(layer, nn.Linear)}
