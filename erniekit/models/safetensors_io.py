"""Read and write NumPy arrays in safetensors files. Does not import Paddle."""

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

#: Named arrays, produced lazily so that only one need be in memory at a time.
Arrays = Iterable[tuple[str, NDArray[Any]]]

_TYPE_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class TensorSpec(NamedTuple):
    """The shape and dtype of a tensor that is yet to be written."""

    shape: list[int]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def stored_shapes(path: Path) -> dict[str, list[int]]:
    """Return the shape of each tensor in a file, without reading its values."""
    with _open_file(path) as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def read_array(path: Path, name: str) -> NDArray[Any]:
    """Read one tensor. The file is opened anew, so that mapped pages do not pile up in memory."""
    with _open_file(path) as file:
        return view_as_bfloat16(file.get_tensor(name))


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write a file from arrays that are all in memory."""
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(None, str(error), str(path)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library makes files private.


def stream_arrays(
    files: Mapping[Path, Mapping[str, TensorSpec]], arrays: Arrays, *, for_paddle: bool = False
) -> None:
    """Write the headers of `files`, and then each array as it arrives, in any order.

    `safetensors` itself can write a file only with all of its arrays in memory. `for_paddle` marks
    the files, and encodes bfloat16, as Paddle's own loaders expect.
    """
    # Baidu's loaders refuse a file that says it is PyTorch's.
    metadata = {"format": "np" if for_paddle else "pt"}
    codes = _TYPE_CODES | ({"bfloat16": "U16"} if for_paddle else {})
    locations: dict[str, tuple[Path, int]] = {}
    for path, specs in files.items():
        entries: dict[str, Any] = {}
        end = 0
        # float32 goes first, so that every tensor is aligned.
        for name, spec in sorted(specs.items(), key=lambda item: item[1].dtype != "float32"):
            span = [end, end + spec.nbytes]
            end += spec.nbytes
            entries[name] = {"dtype": codes[spec.dtype], "shape": spec.shape, "data_offsets": span}
        header = json.dumps({"__metadata__": metadata, **entries}).encode()
        header += b" " * (-len(header) % 8)
        start = path.write_bytes(len(header).to_bytes(8, "little") + header)
        locations |= {name: (path, start + e["data_offsets"][0]) for name, e in entries.items()}
    for name, array in arrays:
        path, offset = locations.pop(name)
        shape, dtype = files[path][name]
        assert list(array.shape) == shape, name
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(array.astype(dtype, order="C", copy=False).ravel().view(np.uint8).data)
    assert not locations, list(locations)


def view_as_bfloat16(array: NDArray[Any]) -> NDArray[Any]:
    """View uint16 as bfloat16, which Paddle represents so in NumPy and in its files."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def _open_file(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="np")
    except safetensors.SafetensorError as error:
        raise ConfigError(
            f"{path} is damaged or cut short ({error}). Fetch it again. If a run wrote it, run the "
            "same `erniekit train` again, which saves it from the last checkpoint."
        ) from None
