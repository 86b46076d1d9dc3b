"""Where a parameter's values lie among a model's files, and the way from the one to the other."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.models.safetensors_io import Arrays, read_array


class TensorRef(NamedTuple):
    """A tensor of a file, or some of its columns."""

    file: Path
    name: str
    shape: list[int]
    #: Whether the file has the transpose of what `transformers` would store.
    flipped: bool = False
    columns: slice = slice(None)

    @property
    def parts(self) -> list["TensorRef"]:
        return [self]

    @property
    def upright_shape(self) -> list[int]:
        return self.shape[:: -1 if self.flipped else 1]

    def read(self) -> NDArray[Any]:
        """As the file has it."""
        return read_array(self.file, self.name)[..., self.columns]

    def upright(self) -> NDArray[Any]:
        """As `transformers` holds it."""
        return self.read().T if self.flipped else self.read()


class StackedTensorRef(NamedTuple):
    """A stack of experts that the files hold as matrices, whose rows follow each other."""

    parts: list[TensorRef]
    upright_shape: list[int]

    @property
    def name(self) -> str:
        return self.parts[0].name

    def upright(self) -> NDArray[Any]:
        return np.concatenate([part.upright() for part in self.parts]).reshape(self.upright_shape)


class ResizedTensorRef(NamedTuple):
    """A table with more tokens than the files have, or fewer."""

    table: Any
    upright_shape: list[int]

    @property
    def parts(self) -> list[TensorRef]:
        return self.table.parts

    @property
    def name(self) -> str:
        return self.table.name

    def upright(self) -> NDArray[Any]:
        return resized(self.table.upright(), self.upright_shape[0])


Source = TensorRef | StackedTensorRef | ResizedTensorRef


def resized(table: NDArray[Any], tokens: int) -> NDArray[Any]:
    """A new row is the mean of the others, so its token starts no likelier than an average one."""
    if tokens <= len(table):
        return table[:tokens]
    mean = table.mean(0, np.float64).astype(table.dtype)
    return np.concatenate([table, np.tile(mean, (tokens - len(table), 1))])


def shapes_of(sources: Iterable[Source]) -> dict[str, list[int]]:
    """Of the whole tensors that these lie in."""
    shapes: dict[str, list[int]] = {}
    for part in (part for source in sources for part in source.parts):
        earlier = shapes.get(part.name)
        shapes[part.name] = (
            [*part.shape[:-1], part.shape[-1] + earlier[-1]] if earlier else part.shape
        )
    return shapes


def as_stored(sources: Mapping[str, Source], upright: Arrays) -> Arrays:
    """From parameters to tensors. One that holds several is given when the last has come."""
    shapes = shapes_of(sources.values())
    begun: dict[str, dict[int, NDArray[Any]]] = {}
    for path, array in upright:
        for part, values in _cut(sources[path], array):
            own = begun.setdefault(part.name, {})
            own[part.columns.start or 0] = values
            if sum(piece.size for piece in own.values()) == math.prod(shapes[part.name]):
                pieces = [piece for _, piece in sorted(begun.pop(part.name).items())]
                yield part.name, np.concatenate(pieces, axis=-1) if pieces[1:] else values


def _cut(source: Source, array: NDArray[Any]) -> Iterator[tuple[TensorRef, NDArray[Any]]]:
    count = len(source.parts)
    pieces = [array] if isinstance(source, TensorRef) else array.reshape(count, -1, array.shape[-1])
    for part, piece in zip(source.parts, pieces):
        yield part, piece.T if part.flipped else piece
