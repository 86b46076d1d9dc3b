"""Values between Paddle and NumPy."""

from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.models.store.arrays import with_bfloat16


def to_array(tensor: Tensor) -> NDArray[Any]:
    return with_bfloat16(tensor.numpy())


def assign(tensor: Tensor, array: NDArray[Any]) -> None:
    """Give a tensor new values, keeping its own type and place."""
    if tensor.dtype == paddle.bfloat16:
        array = array.astype(ml_dtypes.bfloat16, order="C", copy=False).view(np.uint16)
    else:
        array = array.astype(str(tensor.dtype).removeprefix("paddle."), order="C", copy=False)
    tensor.set_value(array)
