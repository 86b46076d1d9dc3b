"""Arrays in safetensors files. Needs no Paddle."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from erniekit.errors import ConfigError

#: Names with their values, of which only one need be in memory at a time.
Arrays = Iterable[tuple[str, NDArray[Any]]]

_TYPE_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class TensorSpec(NamedTuple):
    shape: list[int]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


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


def stream_arrays(
    files: Mapping[Path, Mapping[str, TensorSpec]], arrays: Arrays, *, for_paddle: bool = False
) -> None:
    """Write arrays as they come, in any order.

    The library writes only from a whole file's arrays in memory.
    """
    # Baidu's loaders refuse a file that says it is PyTorch's.
    metadata = {"format": "np" if for_paddle else "pt"}
    codes = _TYPE_CODES | ({"bfloat16": "U16"} if for_paddle else {})
    places: dict[str, tuple[Path, int]] = {}
    for path, forms in files.items():
        entries: dict[str, Any] = {}
        end = 0
        # The widest first, so that each is aligned.
        for name, form in sorted(forms.items(), key=lambda item: item[1].dtype != "float32"):
            span = [end, end := end + form.size]
            entries[name] = {"dtype": codes[form.dtype], "shape": form.shape, "data_offsets": span}
        header = json.dumps({"__metadata__": metadata, **entries}).encode()
        header += b" " * (-len(header) % 8)
        start = path.write_bytes(len(header).to_bytes(8, "little") + header)
        places |= {name: (path, start + e["data_offsets"][0]) for name, e in entries.items()}
    for name, array in arrays:
        path, offset = places.pop(name)
        shape, dtype = files[path][name]
        assert list(array.shape) == shape, name
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(array.astype(dtype, order="C", copy=False).ravel().view(np.uint8).data)
    assert not places, list(places)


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
