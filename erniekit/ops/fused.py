"""The back end for GPU, XPU and plug-in devices: Paddle's fused kernels, where they exist."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, _C_ops
from paddle.nn import functional

from erniekit.config.runtime import Runtime
from erniekit.ops.attention import Attend, Attention, AttentionLayout, AttentionShape
from erniekit.ops.reference import Ops, Rotate

_core = paddle.base.core


def dtype_name(tensor: Tensor) -> str:
    """Return the name of a tensor's dtype, such as "float32"."""
    return str(tensor.dtype).removeprefix("paddle.")


def has_kernels(device: str, names: list[str], dtype: str) -> bool:
    """Whether Paddle would run all of these kernels on the device itself, in that dtype."""
    kind, _, device_id = device.partition(":")
    for name in names:
        # A key reads "(GPU, Undefined(AnyLayout), float16)".
        keys = (key.strip("()").lower().split(", ") for key in _registered().get(name, ()))
        if not any(key[0] == kind and key[-1] == dtype for key in keys):
            return False
    return kind != "xpu" or all(_is_listed(int(device_id or 0), name, dtype) for name in names)


@functools.cache
def _registered() -> dict[str, list[str]]:
    return _core._get_registered_phi_kernels("function")


def _is_listed(device_id: int, name: str, dtype: str) -> bool:
    """Whether this XPU can run a kernel. One build registers those of all generations."""
    types = _core.get_xpu_device_op_support_types(name, _core.get_xpu_device_version(device_id))
    return paddle.base.framework.convert_to_proto_type(dtype) in types


class FusedOps(Ops):
    """The back end for accelerators. An operation without a fused kernel uses the reference."""

    # Each chunk makes a gradient as large as the head, so a large vocabulary needs tall chunks.
    min_chunk_labels = 1024

    def __init__(self, kernels: Mapping[str, str], dtype: str) -> None:
        """`kernels` is from `fused_kernels`. Inputs are cast here, since autocast skips them."""
        self.implementations = {**Ops.implementations, **kernels}
        self._kernels, self._dtype = kernels, dtype

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        kernel = self._kernels.get("rms_norm")
        if kernel is None or epsilon > 1e-3:  # The GPU's kernel refuses a larger one.
            return super().rms_norm(hidden, weight, epsilon)
        rows = hidden.astype(weight.dtype).reshape([-1, *weight.shape])
        rows, _ = _all_or_none_trained(rows, weight)  # A frozen weight is no trouble.
        if kernel == "rms_norm":
            normed, _ = _C_ops.rms_norm(rows, weight, weight.shape, epsilon)
        else:
            normed, _ = _C_ops.fused_rms_norm_ext(rows, weight, epsilon)
        return normed.reshape(hidden.shape)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if "swiglu" not in self._kernels:
            return super().swiglu(gate, up)
        parts = _all_or_none_trained(gate.astype(self._dtype), up.astype(self._dtype))
        return _C_ops.swiglu(*parts).astype(gate.dtype)

    def rope(self, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Rotate:
        if "rope" not in self._kernels:
            return super().rope(cos, sin, interleaved=interleaved)
        cos, sin = (table.unsqueeze([0, 2]).astype(self._dtype) for table in (cos, sin))

        def rotate(heads: Tensor) -> Tensor:
            rotated, _, _ = paddle.incubate.nn.functional.fused_rotary_position_embedding(
                _as_batch(heads, self._dtype),
                sin=sin,
                cos=cos,
                use_neox_rotary_style=interleaved,  # Paddle's word for pairs of neighbours.
            )
            return rotated.reshape(heads.shape).astype(heads.dtype)

        return lambda query, key: (rotate(query), rotate(key))

    def attention(self, layout: AttentionLayout) -> Attention:
        if "attention" not in self._kernels or not suits_flashmask(layout.shape):
            return super().attention(layout)
        return (_SlidingFlashMask if layout.shape.window else _FlashMask)(layout, self._dtype)

    def tower_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if "tower_attention" not in self._kernels or not _suits_flash(query.shape[-1]):
            return super().tower_attention(query, key, value)
        parts = _all_or_none_trained(
            *(_as_batch(part, self._dtype) for part in (query, key, value))
        )
        seed, mask, dropout, causal, returns_softmax, is_test = None, None, 0.0, False, False, False
        attended = _C_ops.flash_attn(
            *parts, seed, mask, dropout, causal, returns_softmax, is_test, ""
        )
        return attended[0].reshape(query.shape).astype(value.dtype)

    def experts(self, hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return super().experts(hidden.astype(self._dtype), *arguments, **options)


def fused_kernels(runtime: Runtime) -> dict[str, str]:
    """Map each operation to the kernel that this device has for it, forward and backward."""
    # The GPU's `fused_rms_norm_ext` is for full precision only.
    # XPU's `rms_norm` is another function.
    norms = {"gpu": ["rms_norm"], "xpu": ["fused_rms_norm_ext"]}
    candidates = {
        "rms_norm": norms.get(runtime.kind, [*norms["xpu"], *norms["gpu"]]),
        "swiglu": ["swiglu"],
        "rope": ["fused_rotary_position_embedding"],
    }
    if _has_flash(runtime):
        candidates["attention"] = ["flashmask_attention"]
        candidates["tower_attention"] = ["flash_attn"]
    found: dict[str, str] = {}
    for operation, names in candidates.items():
        if operation in runtime.reference_ops:
            continue
        dtype = runtime.weight_dtype if operation == "rms_norm" else runtime.compute_dtype
        for name in names:
            # Before Paddle 3.3, the GPU's `rms_norm` was another function too.
            is_rms_norm = name != "rms_norm" or hasattr(functional, name)
            if is_rms_norm and has_kernels(runtime.device, [name, f"{name}_grad"], dtype):
                found.setdefault(operation, name)
    return found


def _has_flash(runtime: Runtime) -> bool:
    is_too_old = runtime.kind == "gpu" and paddle.device.cuda.get_device_capability()[0] < 8
    return runtime.compute_dtype != "float32" and not is_too_old


def suits_flashmask(shape: AttentionShape) -> bool:
    return _suits_flash(shape.head_dim) and not shape.has_sinks


def _suits_flash(head_dim: int) -> bool:
    return head_dim % 8 == 0 and head_dim <= 256


def _all_or_none_trained(*inputs: Tensor) -> list[Tensor]:
    """Make all inputs need a gradient if one does. XPU's backward kernels write one for each."""
    if all(tensor.stop_gradient for tensor in inputs):
        return list(inputs)
    trained = [tensor.detach() if tensor.stop_gradient else tensor for tensor in inputs]
    for tensor in trained:
        tensor.stop_gradient = False
    return trained


class _FlashMask:
    """Attention over a forest with Paddle's FlashMask kernel, which takes `visible_until`."""

    def __init__(self, layout: AttentionLayout, dtype: str) -> None:
        self._dtype = dtype
        self.arrays = {"visible_until": layout.visible_until}

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        vector = tensors["visible_until"].astype("int32").reshape([1, 1, -1, 1])

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            parts = (_as_batch(part, self._dtype) for part in (query, key, value))
            attended = _flashmask(*_all_or_none_trained(*parts), vector=vector)
            return attended.reshape(query.shape).astype(value.dtype)

        return attend


class _SlidingFlashMask(_FlashMask):
    """A sliding window with FlashMask.

    Behind a branch point, the queries that see a key are several ranges, which the kernel's one
    integer cannot say. So each branch is laid out unshared for the kernel, after a copy of the
    ancestors within its window. Every batch takes this path, so that all ranks compute alike.
    """

    def __init__(self, layout: AttentionLayout, dtype: str) -> None:
        super().__init__(layout, dtype)
        until, window = layout.visible_until, layout.shape.window
        assert window
        rows = own = np.arange(len(until))
        if layout.depths().max() >= window:  # Otherwise full attention is exact.
            runs = itertools.pairwise([0, *np.unique(until).tolist()])
            branches = []
            for start, end in runs:
                ancestors = np.flatnonzero(until[:start] > start)
                branches.append(
                    np.append(ancestors[max(0, len(ancestors) - window + 1) :], own[start:end])
                )
            rows, lengths = np.concatenate(branches), list(map(len, branches))
            until = np.minimum(
                np.repeat(np.cumsum(lengths), lengths), np.arange(len(rows)) + window
            )
            own = np.unique(rows, return_index=True)[1]  # A position comes before its copies.
        self.arrays = {"visible_until": until, "rows": rows, "own": own}

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        attend_unshared = super().on_device(tensors)

        def attend(layer: int, *parts: Tensor) -> Tensor:
            attended = attend_unshared(
                layer, *(paddle.gather(part, tensors["rows"]) for part in parts)
            )
            return paddle.gather(attended, tensors["own"])

        return attend


def _flashmask(*parts: Tensor, vector: Tensor) -> Tensor:
    if vector.place.is_gpu_place():  # The wrapper picks a faster kernel on the newest GPUs.
        return functional.flashmask_attention(*parts, vector, causal=True)
    # The wrapper would make this same call, after reading flags that only GPU builds have.
    dropout, causal, returns_softmax, is_test = 0.0, True, False, False
    return _C_ops.flashmask_attention(
        *parts, vector, None, dropout, causal, returns_softmax, is_test, ""
    )[0]


def _as_batch(heads: Tensor, dtype: str) -> Tensor:
    return heads.astype(dtype).reshape([1, *heads.shape])
