"""A decoder's layers for one token of each row, written down once and played for every token.

With so few rows, Python takes longer to prepare a kernel than the kernel takes. So the layers run
once on stand-ins for tensors, which note the calls. A stand-in is no tensor: an operation that is
not known here fails, and is not left out of the next pass in silence.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor

from erniekit.ops.attention import Attend
from erniekit.ops.cpu.arrays import FLOAT32, Array, array_of, empty, tensor_of
from erniekit.ops.cpu.onednn import to_copy, to_gate, to_multiply, to_norm
from erniekit.ops.cpu.tuned import swap_matrix


class TracedTensor:
    """Has what the layers ask of a tensor. Its array gets its values as the tape is played."""

    def __init__(self, tape: "DecodeGraph", array: Array) -> None:
        self.tape, self.array, self.shape = tape, array, list(array.shape)
        self._operands = {FLOAT32: array}

    def reshape(self, shape: Sequence[int]) -> "TracedTensor":
        return TracedTensor(self.tape, self.array.reshape(shape))

    def __add__(self, other: "TracedTensor") -> "TracedTensor":
        return self._by_value(np.add, other.array)

    def __mul__(self, factor: float | Array) -> "TracedTensor":
        return self._by_value(np.multiply, factor)

    def linear(self, weight: Tensor, bias: Tensor | None, dtype: np.dtype[Any]) -> "TracedTensor":
        if dtype not in self._operands:
            self._operands[dtype] = self.tape.blank(self.shape, dtype)
            self.tape.note(to_copy(self.array.ravel(), self._operands[dtype].ravel()))
        right = array_of(weight) if dtype != FLOAT32 else self.tape.widened(array_of(weight))
        result = self.tape.blank((self.shape[0], right.shape[1]))
        self.tape.note(to_multiply(self._operands[dtype], right, result))
        if bias is not None:
            self.tape.note(partial(np.add, result, array_of(bias), result))
        return TracedTensor(self.tape, result)

    def rms_norm(self, weight: Tensor, epsilon: float) -> "TracedTensor":
        rows = self.array.reshape(-1, self.shape[-1])
        squares, result = self.tape.blank(rows.shape[:1]), self.tape.blank(rows.shape)
        self.tape.note(
            partial(np.einsum, "ij,ij->i", rows, rows, out=squares),
            partial(np.divide, squares, np.float32(rows.shape[1]), squares),
            to_norm(rows, squares, array_of(weight), epsilon, result),
        )
        return TracedTensor(self.tape, result.reshape(self.shape))

    def swiglu(self, up: "TracedTensor") -> "TracedTensor":
        result = self.tape.blank(self.shape)
        self.tape.note(to_gate(self.array, up.array, result))
        return TracedTensor(self.tape, result)

    def _by_value(self, function: np.ufunc, other: float | Array) -> "TracedTensor":
        result = self.tape.blank(self.shape)
        self.tape.note(partial(function, self.array, other, result))
        return TracedTensor(self.tape, result)


class DecodeGraph:
    """It reads the weights where they lie, so it holds while none is replaced."""

    def __init__(self, rows: int, width: int, dim: int, *, interleaved: bool) -> None:
        self._hidden, self._angles = empty((rows, width)), empty((2, rows, 1, dim))
        self._swap = swap_matrix(dim, interleaved)
        self._calls: list[Callable[[], object]] = []
        #: All layers use the same arrays, which so stay in the processor's cache.
        self._arrays: dict[Any, Array] = {}
        self._used: Counter[Any] = Counter()
        #: The present pass's attention. The calls hold this and not the tape, which is so no cycle.
        self._attends: list[Attend] = []

    def record(self, layer: Callable[[Any], Any]) -> None:
        """It takes what the last one gave."""
        self._used.clear()
        result = layer(TracedTensor(self, self._hidden))
        self.note(partial(np.copyto, self._hidden, result.array))

    def play(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        self._hidden[:], self._angles[:, :, 0] = array_of(hidden), [array_of(cos), array_of(sin)]
        self._attends[:] = [attend]
        try:
            for call in self._calls:
                call()
        finally:
            self._attends.clear()  # Or a cache that did not fit would stay.
        return tensor_of(self._hidden).clone()

    def rotate(self, query: Any, key: Any) -> tuple[Any, Any]:
        return self._rotated(query), self._rotated(key)

    def attend(self, layer: int, query: Any, key: Any, value: Any) -> Any:
        tensors = [tensor_of(own.array) for own in (query, key, value)]
        result, attends = self.blank(query.shape), self._attends
        self.note(lambda: np.copyto(result, array_of(attends[0](layer, *tensors))))
        return TracedTensor(self, result)

    def note(self, *calls: Callable[[], object]) -> None:
        self._calls += calls

    def blank(self, shape: Sequence[int], dtype: np.dtype[Any] = FLOAT32) -> Array:
        """One that this layer has not used yet."""
        kind = *shape, dtype
        self._used[kind] += 1
        if (key := (kind, self._used[kind])) not in self._arrays:
            self._arrays[key] = empty(shape, dtype)
        return self._arrays[key]

    def widened(self, weight: Array) -> Array:
        """In float32, until the next weight of its size is widened."""
        if weight.dtype == FLOAT32:
            return weight
        if weight.size not in self._arrays:
            self._arrays[weight.size] = empty([weight.size])
        self.note(to_copy(weight.ravel(), self._arrays[weight.size]))
        return self._arrays[weight.size].reshape(weight.shape)

    def _rotated(self, heads: TracedTensor) -> TracedTensor:
        cos, sin = self._angles
        swapped = heads.reshape([-1, heads.shape[2]]).linear(self._swap, None, FLOAT32)
        return heads * cos + swapped.reshape(heads.shape) * sin
