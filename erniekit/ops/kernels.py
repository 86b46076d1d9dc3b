"""Which kernels a device has."""

import functools

import paddle
from paddle import Tensor

_core = paddle.base.core


def dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def has_kernels(device: str, names: list[str], dtype: str) -> bool:
    """Whether Paddle would run all of these on the device itself, in that type."""
    kind, _, card = device.partition(":")
    for name in names:
        # A key reads "(GPU, Undefined(AnyLayout), float16)".
        keys = (key.strip("()").lower().split(", ") for key in _registered().get(name, ()))
        if not any(key[0] == kind and key[-1] == dtype for key in keys):
            return False
    return kind != "xpu" or all(_is_listed(int(card or 0), name, dtype) for name in names)


@functools.cache
def _registered() -> dict[str, list[str]]:
    return _core._get_registered_phi_kernels("function")


def _is_listed(card: int, name: str, dtype: str) -> bool:
    """One XPU build registers the kernels of all generations. A list says which a card can run."""
    types = _core.get_xpu_device_op_support_types(name, _core.get_xpu_device_version(card))
    return paddle.base.framework.convert_to_proto_type(dtype) in types
