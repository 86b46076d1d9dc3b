"""Values between Paddle and NumPy."""

from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.models.store.arrays import with_bfloat16
from erniekit.ops.kernels import dtype_of


def to_array(tensor: Tensor) -> NDArray[Any]:
    return with_bfloat16(tensor.numpy())


def assign(tensor: Tensor, array: NDArray[Any], dtype: str | None = None) -> None:
    """Give a tensor values in its own memory, and by default in its own type.

    An empty one goes to the current device.
    """
    assert list(array.shape) == tensor.shape
    array = array.astype(dtype or dtype_of(tensor), order="C", copy=False)
    is_on_host = tensor._is_initialized() and tensor.place.is_cpu_place()
    tensor.get_tensor().set(
        array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array,
        paddle.CPUPlace() if is_on_host else paddle.framework._current_expected_place(),
    )
