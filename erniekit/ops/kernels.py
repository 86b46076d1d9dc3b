"""Which kernels a device has."""

from paddle import Tensor


def dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")
