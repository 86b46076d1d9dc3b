"""The oneDNN library in Paddle's wheel, called through ctypes on arrays' own memory."""

import ctypes
import enum
from collections.abc import Callable, Sequence
from ctypes import byref, c_char, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from erniekit.ops.cpu.arrays import Array, empty
from erniekit.utils.cpu import AVX512, has_instructions, onednn

# WAS-MODULE-DOC The oneDNN library in Paddle's wheel, called on arrays' own memory.
#
# Eager Paddle never picks its kernels. They know bfloat16, and all of them use every thread.
# The numbers here are those of `dnnl_types.h`, which hold for all of version 3.


_CPU = _IN_ORDER = _OUR_SCRATCH = _OUT_OF_MEMORY = 1
_SCRATCH_QUERY, _STEP_ROLES = 136, 32768
_STATUSES = {_OUT_OF_MEMORY: "out of memory", 2: "invalid arguments", 3: "unimplemented"}
#: By an item's size: bfloat16 and float32.
_TYPES = {2: 2, 4: 3}


class Role(enum.IntEnum):
    SOURCE, SECOND, RESULT = 1, 2, 17
    MEAN, VARIANCE, SCALE, SCRATCH = 49, 50, 51, 80
    FOR_SOURCE, FOR_RESULT, FOR_SCALE = 129, 145, 255


class Step(NamedTuple):
    """Done to each of a result's values before it is written."""

    #: A binary or an element-wise algorithm, or None to add what the result held before.
    algorithm: int | None
    operand: Array | None = None


class Call:
    """A function of the library with its arguments. To make it again takes little of Python."""

    def __init__(self, function: Any, arguments: tuple[Any, ...], *, holding: Any) -> None:
        """`holding` has what the arguments point to."""
        self._function, self._arguments, self._holding = function, arguments, holding

    def __call__(self) -> None:
        _check(self._function, self._function(*self._arguments))


def primitive(
    name: str, arguments: tuple[Any, ...], arrays: dict[Role, Array], steps: Sequence[Step] = ()
) -> Call:
    """`arguments` are those of its `primitive_desc_create`, with a role for each descriptor.

    It is compiled for the calling thread's number of threads.
    """
    given: dict[int, Array] = dict(arrays.items())
    for number, step in enumerate(steps, 1):
        if step.operand is not None:
            given[_STEP_ROLES * number + Role.SECOND] = step.operand
    layouts = tuple((role, a.itemsize, a.shape, a.strides) for role, a in given.items())
    algorithms = tuple(step.algorithm for step in steps)
    return _compiled(name, arguments, layouts, algorithms, _quick().omp_get_max_threads()).on(given)


class _Handles:
    """Objects of the library, which live as long as this does."""

    def __init__(self) -> None:
        self._destroyers: list[tuple[Any, c_void_p]] = []

    def new(self, kind: str, *arguments: Any, by: str = "") -> c_void_p:
        handle = c_void_p()
        _do(by or f"{kind}_create", byref(handle), *arguments)
        self._destroyers.append((getattr(_quick(), f"dnnl_{kind}_destroy"), handle))
        return handle

    def __del__(self) -> None:
        for destroy, handle in reversed(self._destroyers):
            destroy(handle)


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


class _Kernel:
    """A primitive for arrays of certain layouts. Several threads may run it at once."""

    def __init__(
        self, name: str, arguments: tuple[Any, ...], layouts: Any, algorithms: Any, threads: int
    ) -> None:
        self._own = own = _Handles()
        self._layouts = {role: self._described(*layout) for role, *layout in layouts}
        given = [self._layouts[a] if isinstance(a, Role) else _as_c(a) for a in arguments]
        if name == "reorder":  # It has an engine for each side.
            given = [given[0], _engine(), given[1], _engine()]
        else:
            given.insert(0, _engine())
        given.append(self._attributes(algorithms))
        plan = own.new("primitive_desc", *given, by=f"{name}_primitive_desc_create")
        self._primitive = own.new("primitive", plan)
        scratch = c_void_p(_quick().dnnl_primitive_desc_query_md(plan, _SCRATCH_QUERY, 0))
        self._layouts[Role.SCRATCH] = scratch
        self._scratch_bytes = _quick().dnnl_memory_desc_get_size(scratch)

    def on(self, arrays: dict[int, Array]) -> Call:
        if self._scratch_bytes:
            arrays[Role.SCRATCH] = np.empty(self._scratch_bytes, np.uint8)
        own = _Handles()
        memories = [
            (role, own.new("memory", self._layouts[role], _engine(), c_void_p(array.ctypes.data)))
            for role, array in arrays.items()
        ]
        stream, given = (
            own.new("stream", _engine(), _IN_ORDER),
            (_Argument * len(arrays))(*(_Argument(*one) for one in memories)),
        )
        arguments = self._primitive, stream, len(given), given
        return Call(onednn().dnnl_primitive_execute, arguments, holding=(self, own, arrays))

    def _described(self, size: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> c_void_p:
        vector = c_int64 * 12
        layout = len(shape), vector(*shape), _TYPES[size], vector(*(s // size for s in strides))
        return self._own.new("memory_desc", *layout, by="memory_desc_create_with_strides")

    def _attributes(self, algorithms: Sequence[int | None]) -> c_void_p:
        attributes, steps = self._own.new("primitive_attr"), self._own.new("post_ops")
        for number, algorithm in enumerate(algorithms, 1):
            if algorithm is None:
                _do("post_ops_append_sum", steps, c_float(1), 0, 0)
            elif operand := self._layouts.get(_STEP_ROLES * number + Role.SECOND):
                _do("post_ops_append_binary", steps, algorithm, operand)
            else:
                _do("post_ops_append_eltwise", steps, algorithm, c_float(1), c_float(0))
        _do("primitive_attr_set_post_ops", attributes, steps)
        # The library's own belongs to the thread that made the primitive.
        _do("primitive_attr_set_scratchpad_mode", attributes, _OUR_SCRATCH)
        return attributes


# Each batch has new shapes. Kernels that outlive it lie scattered over the heap, and with a
# thousand of them, a run grows by a quarter.
_compiled = lru_cache(128)(_Kernel)


@cache
def _engine() -> c_void_p:
    _do("set_primitive_cache_capacity", 0)  # It would keep the kernels that we let go.
    _do("engine_create", byref(engine := c_void_p()), _CPU, c_size_t(0))
    return engine


@cache
def _quick() -> Any:
    """The same library, for calls that are too short to let go of Python's lock."""
    library = ctypes.PyDLL(onednn()._name)
    library.dnnl_primitive_desc_query_md.restype = c_void_p
    library.dnnl_memory_desc_get_size.restype = c_size_t
    return library


def _as_c(argument: Any) -> Any:
    return c_float(argument) if isinstance(argument, float) else argument


def _do(name: str, *arguments: Any) -> None:
    function = getattr(_quick(), f"dnnl_{name}")
    _check(function, function(*arguments))


def _check(function: Any, status: int) -> None:
    if status:
        kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        cause = _STATUSES.get(status, f"the status {status}")
        raise kind(f"{function.__name__} gave {cause}. `erniekit doctor` checks this processor.")


# WAS-MODULE-DOC oneDNN's kernels on arrays. Each writes into a `result` that it is given.
#
# Those that are named `to_…` return the call, which may be made any number of times.


_MULTIPLY, _LARGER = 0x1FFF1, 0x1FFF2
_GELU, _SILU, _SOFTMAX = 0x2B, 0x2C, 0x30000
_FORWARD, _BACKWARD, _GIVEN_STATISTICS, _SCALED = 96, 128, 1, 2
#: Below this many values, NumPy is done before oneDNN has begun.
_FEWEST_TO_CAST = 1 << 16
_ONE_TO_ONE = Role.SOURCE, Role.RESULT
_BACKWARDS = Role.FOR_SOURCE, Role.FOR_RESULT


def multiply(left: Array, right: Array, result: Array, **options: Any) -> None:
    to_multiply(left, right, result, **options)()


def to_multiply(
    left: Array, right: Array, result: Array, *, scale: float = 1, adds: bool = False
) -> Call:
    """Two matrices of one type, perhaps transposed, to float32. Sums are made in float32.

    This is oneDNN's BLAS, which unlike its `matmul` compiles nothing for a new shape.
    """
    assert left.dtype == right.dtype and result.shape == (len(left), right.shape[1])
    (first, *a), (second, *b), (_, *c) = _matrix(left), _matrix(right), _matrix(result)
    arguments = first, second, *result.shape, len(right), scale, *a, *b, adds, *c
    return Call(_gemm(left.itemsize), arguments, holding=(left, right, result))


def _matrix(array: Array) -> tuple[bytes, int, int]:
    """Whether it is transposed, where it is, and how far apart its stored rows are."""
    (height, width), (down, across) = array.shape, array.strides
    if across == array.itemsize and down >= width * across:
        return b"N", array.ctypes.data, down // across
    return b"T", array.ctypes.data, max(height, across // down)


@cache
def _gemm(item_size: int) -> Any:
    function = onednn().dnnl_sgemm if item_size == 4 else onednn().dnnl_gemm_bf16bf16f32
    matrix = c_void_p, c_int64
    function.argtypes = (c_char, c_char, *[c_int64] * 3, c_float, *matrix * 2, c_float, *matrix)
    return function


def copy(source: Array, result: Array) -> None:
    """Between any types and strides. Rounding is to the nearest, and then to even."""
    if source.size < _FEWEST_TO_CAST:
        np.copyto(result, source, "unsafe")
    else:
        to_copy(source, result)()


def to_copy(source: Array, result: Array) -> Callable[[], None]:
    if source.dtype != result.dtype and not has_instructions(AVX512):
        return partial(np.copyto, result, source, "unsafe")  # oneDNN's is 100 times slower there.
    return primitive("reorder", _ONE_TO_ONE, {Role.SOURCE: source, Role.RESULT: result})


def cast(source: Array, dtype: np.dtype[Any]) -> Array:
    """Of a contiguous array."""
    if source.dtype == dtype:
        return source
    result = empty(source.shape, dtype)
    copy(source.ravel(), result.ravel())
    return result


def times(first: Array, second: Array, result: Array, *, adds: bool = False) -> None:
    _to_combine(_MULTIPLY, first, second, result, [Step(None)] * adds)()


def _to_combine(
    algorithm: int, first: Array, second: Array, result: Array, steps: list[Step]
) -> Call:
    arrays = {Role.SOURCE: first, Role.SECOND: second, Role.RESULT: result}
    return primitive("binary", (algorithm, *arrays), arrays, steps)


def to_gate(gate: Array, factor: Array, result: Array) -> Call:
    # Only the kernel for two operands has a fast way to further steps.
    return _to_combine(_LARGER, gate, gate, result, [Step(_SILU), Step(_MULTIPLY, factor)])


def silu_back(gate: Array, above: Array, result: Array) -> None:
    arrays = {Role.FOR_SOURCE: result, Role.FOR_RESULT: above, Role.SOURCE: gate}
    primitive("eltwise_backward", (_SILU, *arrays, 1.0, 0.0, None), arrays)()


def gelu(source: Array, result: Array) -> None:
    arrays = {Role.SOURCE: source, Role.RESULT: result}
    primitive("eltwise_forward", (_FORWARD, _GELU, *arrays, 0.0, 0.0), arrays)()


def to_softmax(scores: Array, result: Array) -> Call:
    arrays = {Role.SOURCE: scores, Role.RESULT: result}
    return primitive("softmax_forward", (_FORWARD, _SOFTMAX, *arrays, scores.ndim - 1), arrays)


def to_softmax_back(weights: Array, slopes: Array) -> Callable[[], None]:
    """In place, from the slopes by the weights to those by the scores."""

    def plainly() -> None:
        np.subtract(slopes, np.einsum("ij,ij->i", weights, slopes)[:, None], slopes)
        np.multiply(slopes, weights, slopes)

    if not has_instructions(AVX512):  # oneDNN's would then take five times as long.
        return plainly
    arrays = {Role.FOR_SOURCE: slopes, Role.FOR_RESULT: slopes, Role.RESULT: weights}
    return primitive("softmax_backward", (_SOFTMAX, *arrays, weights.ndim - 1, None), arrays)


def to_norm(rows: Array, squares: Array, weight: Array, epsilon: float, result: Array) -> Call:
    """RMSNorm is LayerNorm that is told of a mean of 0, and of the mean square as the variance."""
    arrays = {**_statistics(rows, squares, weight), Role.RESULT: result}
    arguments = _FORWARD, *_ONE_TO_ONE, Role.MEAN, epsilon, _GIVEN_STATISTICS | _SCALED
    return primitive("layer_normalization_forward", arguments, arrays)


def norm_back(
    rows: Array, squares: Array, weight: Array, epsilon: float, above: Array, *results: Array
) -> None:
    """The results are the gradients of the rows and of the weight."""
    for_rows, for_weight = results
    arrays = {**_statistics(rows, squares, weight), Role.FOR_RESULT: above}
    arrays |= {Role.FOR_SOURCE: for_rows, Role.FOR_SCALE: for_weight}
    arguments = _BACKWARD, *_BACKWARDS, Role.SOURCE, Role.MEAN, epsilon, _SCALED, None
    primitive("layer_normalization_backward", arguments, arrays)()
    # LayerNorm takes off what would move the mean, which RMSNorm is free to move.
    taken = np.einsum("ij,j->i", above, weight / len(weight)) / np.sqrt(squares + epsilon)
    for_rows += taken[:, None]


def _statistics(rows: Array, squares: Array, weight: Array) -> dict[Role, Array]:
    means = np.zeros_like(squares)
    return {Role.SOURCE: rows, Role.MEAN: means, Role.VARIANCE: squares, Role.SCALE: weight}
