"""Build a model on its device's back end, and load its weights one tensor at a time."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, nn

from erniekit.checkpoint.model_files import ModelFiles
from erniekit.config.runtime import Runtime
from erniekit.errors import ConfigError
from erniekit.models.layers import (
    GroupedLinear,
    Linear,
    WithProjections,
    is_member,
    members_of,
    set_quantized,
)
from erniekit.models.model import Model
from erniekit.models.placement import get_placement, padded_to
from erniekit.models.safetensors_io import view_as_bfloat16
from erniekit.models.tensor_refs import StackedTensorRef
from erniekit.ops.collectives import Degrees, ModelGroups
from erniekit.ops.cpu import compiled
from erniekit.ops.cpu.arrays import dithered
from erniekit.ops.cpu.backend import CompiledOps, OneDnnOps
from erniekit.ops.cpu.portable import PortableCpuOps
from erniekit.ops.fused import FusedOps, dtype_name, fused_kernels
from erniekit.ops.quantization import NF4_BLOCK, QUANTIZED_TYPES, Int8, QuantizedWeight
from erniekit.ops.reference import Ops
from erniekit.utils.cpu import AVX2, has_instructions
from erniekit.utils.text import some_of

#: Where upcasting slows generation down, a dense model with fewer weights is held in float32.
MIN_BF16_WEIGHTS = 1 << 27


def to_array(tensor: Tensor) -> NDArray[Any]:
    return view_as_bfloat16(tensor.numpy())


def assign(tensor: Tensor, array: NDArray[Any], dtype: str | None = None) -> None:
    """Copy an array into a tensor's own memory, by default in the tensor's dtype.

    A tensor without memory is allocated on the current device.
    """
    assert list(array.shape) == tensor.shape
    array = array.astype(dtype or dtype_name(tensor), order="C", copy=False)
    place = paddle.framework._current_expected_place()
    if tensor._is_initialized() and tensor.place.is_cpu_place():
        place = paddle.CPUPlace()
    elif tensor._is_initialized() and tensor.place.is_cuda_pinned_place():
        place = paddle.CUDAPinnedPlace()
    tensor.get_tensor().set(
        array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array, place
    )


def choose_ops(runtime: Runtime) -> Ops:
    """Return the back end for a device. A model gets one as it is built, and keeps it."""
    if runtime.device != "cpu":
        return FusedOps(fused_kernels(runtime), runtime.compute_dtype)
    if not has_instructions(AVX2):
        return PortableCpuOps()
    return (CompiledOps if compiled.library() else OneDnnOps)(runtime.compute_dtype)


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


def join_projections(model: Model, dtype: str) -> None:
    """Have q, k and v of an empty model be one product, and gate and up another."""
    with empty_init(dtype):
        for layer in model.sublayers():
            if isinstance(layer, WithProjections):
                layer.join_projections()


class WeightLoader:
    """Gives an empty model's parameters their values."""

    def __init__(self, files: ModelFiles, model: Model) -> None:
        self._files, self._model = files, model
        self._parameters = dict(model.named_parameters())
        self._linear = linear_weights(model)
        self._unfilled = {parameter.name: path for path, parameter in self._parameters.items()}
        self._bf16_names: set[str] = set()
        self._rounds_to_bf16 = False
        self._quantization: str | None = None
        self._quantized_names: set[str] = set()
        self._check_fit()

    def skip(self, paths: Collection[str]) -> None:
        """Leave out the parameters at these paths, which get their values from elsewhere."""
        self._unfilled = {name: path for name, path in self._unfilled.items() if path not in paths}

    def divide(self, groups: ModelGroups) -> None:
        """Keep only this rank's part of each parameter. Call this once the adapters are added."""
        self._model.set_groups(groups)
        for parameter in self._model.parameters():
            placement = get_placement(parameter)
            if placement.parts(groups.degrees) == 1:
                continue
            values = to_array(parameter) if parameter._is_initialized() else None
            parameter.whole_shape = parameter.shape
            shape = placement.local_shape(parameter.shape, groups.degrees)
            if values is not None:
                parameter._clear_data()
            parameter.get_tensor()._set_dims(shape)
            if values is not None:
                assign(parameter, self._own_part(parameter, values))

    def keep_frozen_in_bf16(self, compute_dtype: str) -> None:
        """On the CPU, hold frozen layers in bf16 if they are stored or multiplied in it."""
        self._rounds_to_bf16 = compute_dtype == "bfloat16"
        weights = bf16_candidates(self._model, compute_dtype)
        self.keep_in_bf16(weight for weight in weights if weight.stop_gradient)

    def keep_in_bf16(self, weights: Iterable[Tensor]) -> None:
        """On the CPU, hold these weights in bf16 if they are stored in it. They must not change."""
        self._bf16_names |= {weight.name for weight in weights}

    def quantise(self, kind: str | None) -> None:
        """Quantise the frozen projections as they load. `kind` is a `compute_type`, or None."""
        frozen = {weight.name for weight in self._model.projections() if weight.stop_gradient}
        self._quantization, self._quantized_names = kind, frozen if kind else set()

    def fill(self, parameter: Tensor) -> None:
        """Load one parameter, unless it is filled already or is not the base model's."""
        members = members_of(parameter)
        if is_member(parameter) or members[0].name not in self._unfilled:
            return
        paths = [self._unfilled.pop(member.name) for member in members]
        if parameter.name in self._quantized_names:
            set_quantized(parameter, self._quantized(paths))
            return
        array = self._read_joined(paths)
        may_be_bf16 = parameter.name in self._bf16_names
        if may_be_bf16 and self._rounds_to_bf16 and array.dtype != "bfloat16":
            # Adding a threshold to some NaNs' bits would make numbers of them.
            array = dithered(np.where(np.isnan(array), np.nan, array).astype(np.float32, "C"))
        assign(parameter, array, "bfloat16" if may_be_bf16 and array.dtype == "bfloat16" else None)

    def fill_all(self) -> None:
        # The host holds a few copies of the tensor on its way, so the largest go first.
        for parameter in sorted(self._model.parameters(), key=lambda p: -int(p.size)):
            self.fill(parameter)

    def _own_part(self, parameter: Tensor, whole: NDArray[Any]) -> NDArray[Any]:
        placement, groups = get_placement(parameter), self._model.groups
        return placement.take(whole, placement.own_part(groups), groups.degrees)

    def _read(self, path: str) -> NDArray[Any]:
        """Read this rank's part of a parameter, in Paddle's layout."""
        parameter, groups = self._parameters[path], self._model.groups
        stored = self._files.weights.get(path)
        if isinstance(stored, StackedTensorRef) and groups.degrees.ranks > 1:
            count = parameter.shape[0]  # Each rank reads only its own experts from the disk.
            return padded_to(stored.read_experts(groups.expert_block * count, count), count)
        array = initial_values(self._files, self._model, path)
        return self._own_part(parameter, array.T if path in self._linear else array)

    def _read_joined(self, paths: list[str]) -> NDArray[Any]:
        arrays = list(map(self._read, paths))
        return np.concatenate(arrays, -1) if arrays[1:] else arrays[0]

    def _quantized(self, paths: list[str]) -> QuantizedWeight:
        """Quantise this rank's part of a weight with the scales that the whole would get."""
        assert self._quantization
        parameter = self._parameters[paths[0]]
        if paths[0] not in self._linear:
            stack = self._read(paths[0])
            return QUANTIZED_TYPES[self._quantization](stack.reshape(-1, stack.shape[-1]))
        is_by_input = get_placement(parameter).under(self._model.groups.degrees).axis == 0
        if is_by_input and self._quantization == "wint8":  # A scale spans all of a row.
            quantized = Int8(initial_values(self._files, self._model, paths[0]))
            quantized.keep_inputs(lambda codes: self._own_part(parameter, codes.T).T)
            return quantized
        return self._model.ops.quantize(self._quantization, self._read_joined(paths).T)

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


def check_divisible(model: Model, name: str, degrees: Degrees, quantisation: str | None) -> None:
    """Refuse degrees that this model, which is still whole and empty, cannot be divided by."""
    if heads := model.config.indivisible_heads(degrees.tensor):
        fitting = (str(n) for n in range(1, 17) if not model.config.indivisible_heads(n))
        raise ConfigError(
            f"tensor_parallel_degree: {name} has {heads}, which {degrees.tensor} ranks cannot "
            f"divide. Set it to {' or '.join(fitting)}."
        )
    if quantisation == "nf4":
        for weight in model.projections():
            placement = get_placement(weight).under(degrees)
            is_by_input = placement.axis == 0 and not placement.of_experts
            if is_by_input and placement.local_shape(weight.shape, degrees)[0] % NF4_BLOCK:
                raise ConfigError(
                    f"tensor_parallel_degree: {degrees.tensor} ranks would cut nf4's blocks of "
                    f"{NF4_BLOCK} weights in {name}. Use a lower degree, or compute_type: wint8."
                )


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
    needs_upcast = compute_dtype != "bfloat16" and not model.ops.reads_bf16_in_place
    return weights if has_experts or is_large or not needs_upcast else []


def linear_weights(model: Model) -> set[str]:
    """Return the paths of weights that are [in, out] in Paddle and [out, in] in `transformers`."""
    layers = model.named_sublayers()
    return {f"{path}.weight" for path, layer in layers if isinstance(layer, nn.Linear)}
