"""Arrays in safetensors files. Needs no Paddle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from erniekit.errors import ConfigError


def stored_shapes(path: Path) -> dict[str, list[int]]:
    with _opened(path) as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def read_array(path: Path, name: str) -> NDArray[Any]:
    """Opens the file for each tensor, so that its mapped pages do not pile up in memory."""
    with _opened(path) as file:
        return with_bfloat16(file.get_tensor(name))


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(None, str(error), str(path)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library makes files private.


def with_bfloat16(array: NDArray[Any]) -> NDArray[Any]:
    """Paddle spells bfloat16 as uint16, in NumPy and in its files."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def _opened(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="np")
    except safetensors.SafetensorError as error:
        raise ConfigError(
            f"{path} is damaged or cut short ({error}). Fetch it again. If a run wrote it, run the "
            "same `erniekit train` again, which saves it from the last checkpoint."
        ) from None
