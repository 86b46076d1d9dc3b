"""A decoder's layers for one token of each sequence, captured once and replayed for every token.

This is the CPU's counterpart of a CUDA graph. With so few rows, Python takes longer to prepare a
kernel than the kernel takes. So the layers run once on `TracedTensor`s, which record the calls.

A `TracedTensor` is no tensor. An operation that it lacks raises while it is traced, and is never
left out in silence: `capture` then returns None, and the model runs its ordinary forward pass.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from erniekit.ops.attention import Attend
from erniekit.ops.cpu.arrays import FLOAT32, Array, as_array, as_tensor, empty
from erniekit.ops.cpu.kernels import Call, Kernels
from erniekit.ops.cpu.onednn import bind_copy
from erniekit.ops.reference import CapturedLayers, LayerFn


def capture(
    kernels: Kernels,
    layers: Sequence[LayerFn],
    rows: int,
    width: int,
    dim: int,
    *,
    interleaved: bool,
) -> CapturedLayers | None:
    """Trace the layers, or return None if one uses an operation that the graph lacks."""
    graph = DecodeGraph(kernels, rows, width, dim, interleaved=interleaved)
    try:
        for layer in layers:
            graph.trace(layer)
    except Exception:  # Of any type, from Paddle. A real bug raises again in the ordinary pass.
        return None
    return graph.replay


class TracedTensor:
    """What a layer gets in place of a tensor. Its array is filled when the graph is replayed."""

    def __init__(self, graph: "DecodeGraph", array: Array) -> None:
        self._graph, self._array, self.shape = graph, array, list(array.shape)
        self._layer = graph.traced_layers
        self._operands: dict[np.dtype[Any], Array] = {}

    @property
    def array(self) -> Array:
        if self._layer != self._graph.traced_layers:
            raise TypeError("A later layer has reused this tensor's buffer.")
        return self._array

    def reshape(self, shape: Sequence[int]) -> "TracedTensor":
        return TracedTensor(self._graph, self.array.reshape(shape))

    def __add__(self, other: "TracedTensor | Tensor") -> "TracedTensor":
        """A tensor must be a parameter, such as a bias, since it is read again in each replay."""
        if isinstance(other, TracedTensor):
            return self._elementwise(np.add, other.array)
        if not isinstance(other, EagerParamBase):
            raise TypeError(f"The decode graph cannot add {type(other)}.")
        return self._elementwise(np.add, as_array(other))

    def __mul__(self, factor: float | Array) -> "TracedTensor":
        return self._elementwise(np.multiply, factor)

    def linear(self, weight: Tensor, bias: Tensor | None, dtype: np.dtype[Any]) -> "TracedTensor":
        graph, left, right = self._graph, self.array, as_array(weight)
        if dtype != FLOAT32:
            if dtype not in self._operands:
                self._operands[dtype] = graph.buffer(self.shape, dtype)
                graph.record(bind_copy(left.ravel(), self._operands[dtype].ravel()))
            left = self._operands[dtype]
        result = graph.buffer((self.shape[0], right.shape[1]))
        graph.record(graph.kernels.bind_matmul(left, right, result))
        if bias is not None:
            graph.record(partial(np.add, result, as_array(bias), result))
        return TracedTensor(graph, result)

    def rms_norm(self, weight: Tensor, epsilon: float) -> "TracedTensor":
        bind = partial(self._graph.kernels.bind_rms_norm, weight=as_array(weight), epsilon=epsilon)
        rows = self.reshape([-1, self.shape[-1]])
        return rows.apply(bind, rows.shape).reshape(self.shape)

    def swiglu(self, up: "TracedTensor") -> "TracedTensor":
        return self.apply(partial(self._graph.kernels.bind_swiglu, up=up.array), self.shape)

    def apply(self, bind: Callable[..., Call], shape: Sequence[int]) -> "TracedTensor":
        """Record a kernel. `bind` takes this tensor's array, and a `result` of this shape."""
        result = self._graph.buffer(shape)
        self._graph.record(bind(self.array, result=result))
        return TracedTensor(self._graph, result)

    def _elementwise(self, function: np.ufunc, other: float | Array) -> "TracedTensor":
        # NumPy would reject these only in the replay, too late to fall back.
        if not isinstance(other, int | float | np.ndarray):
            raise TypeError(f"The decode graph has no {function.__name__} with {type(other)}.")
        result = self._graph.buffer(np.broadcast(self.array, other).shape)
        self._graph.record(partial(function, self.array, other, result))
        return TracedTensor(self._graph, result)


class DecodeGraph:
    """The recorded calls. They read the weights in place, so none may be replaced afterwards."""

    def __init__(
        self, kernels: Kernels, rows: int, width: int, dim: int, *, interleaved: bool
    ) -> None:
        self.kernels, self.traced_layers = kernels, 0
        self._hidden, self._angles = empty((rows, width)), empty((2, rows, dim))
        self._bind_rope = partial(kernels.bind_rope, angles=self._angles, interleaved=interleaved)
        self._calls: list[Call] = []
        #: All layers use the same buffers, which so stay in the CPU cache.
        self._buffers: dict[Any, Array] = {}
        self._used: Counter[Any] = Counter()
        #: The current pass's attention. Calls hold this list and not the graph, to avoid a cycle.
        self._attends: list[Attend] = []

    def trace(self, layer: LayerFn) -> None:
        """Append a layer, whose input is the previous layer's output."""
        self._used.clear()
        result = layer(TracedTensor(self, self._hidden), self.rotate, self.attend)
        self.record(partial(np.copyto, self._hidden, result.array))
        self.traced_layers += 1

    def replay(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        self._hidden[:] = as_array(hidden)
        self._angles[:] = [as_array(cos), as_array(sin)]
        self._attends[:] = [attend]
        try:
            for call in self._calls:
                call()
        finally:
            self._attends.clear()  # Or a KV cache that did not fit in memory would stay alive.
        return as_tensor(self._hidden).clone()

    def record(self, *calls: Call) -> None:
        self._calls += calls

    def buffer(self, shape: Sequence[int], dtype: np.dtype[Any] = FLOAT32) -> Array:
        """Return a buffer that the current layer has not used yet."""
        kind = *shape, dtype
        self._used[kind] += 1
        key = kind, self._used[kind]
        if key not in self._buffers:
            self._buffers[key] = empty(shape, dtype)
        return self._buffers[key]

    def rotate(self, query: Any, key: Any) -> tuple[Any, Any]:
        return query.apply(self._bind_rope, query.shape), key.apply(self._bind_rope, key.shape)

    def attend(self, layer: int, query: Any, key: Any, value: Any) -> Any:
        tensors = [as_tensor(traced.array) for traced in (query, key, value)]
        result, attends = self.buffer(query.shape), self._attends
        self.record(lambda: np.copyto(result, as_array(attends[0](layer, *tensors))))
        return TracedTensor(self, result)
