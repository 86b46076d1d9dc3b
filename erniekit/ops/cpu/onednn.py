"""The oneDNN library in Paddle's wheel, called through ctypes on NumPy arrays.

Eager Paddle never picks oneDNN's kernels, although they support bf16 and all use every thread. The
constants are those of `dnnl_types.h`, which hold for all of version 3.

Each kernel writes into a `result` that it is given. A function that returns a call binds the kernel
to its arrays without running it, and the call may be made any number of times.
"""

import ctypes
import enum
from collections.abc import Callable, Sequence
from ctypes import byref, c_char, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from erniekit.ops.cpu.arrays import Array, empty
from erniekit.utils.cpu import AVX512, ensure_signal_stacks, has_instructions, onednn

_CPU = _IN_ORDER = _OUR_SCRATCH = _OUT_OF_MEMORY = 1
_SCRATCH_QUERY, _POST_OP_ROLES = 136, 32768
_STATUSES = {_OUT_OF_MEMORY: "out of memory", 2: "invalid arguments", 3: "unimplemented"}
#: By an item's size: bfloat16 and float32.
_TYPES = {2: 2, 4: 3}
_MULTIPLY, _MAXIMUM = 0x1FFF1, 0x1FFF2
_GELU, _SILU, _SOFTMAX = 0x2B, 0x2C, 0x30000
_FORWARD, _BACKWARD, _GIVEN_STATISTICS, _SCALED = 96, 128, 1, 2
#: Below this many values, NumPy is done before oneDNN has begun.
_MIN_CAST_VALUES = 1 << 16


class Role(enum.IntEnum):
    """What an array is to a primitive: oneDNN's `DNNL_ARG_*` numbers."""

    SOURCE, SECOND, RESULT = 1, 2, 17
    MEAN, VARIANCE, SCALE, SCRATCH = 49, 50, 51, 80
    SOURCE_GRAD, RESULT_GRAD, SCALE_GRAD = 129, 145, 255


_ONE_TO_ONE = Role.SOURCE, Role.RESULT
_BACKWARDS = Role.SOURCE_GRAD, Role.RESULT_GRAD


class PostOp(NamedTuple):
    """An operation that is fused into a primitive, and applied to each value of its result."""

    #: A binary or an element-wise algorithm, or None to add what the result held before.
    algorithm: int | None
    operand: Array | None = None


class Call:
    """A library function bound to its arguments, which costs Python little to call again."""

    def __init__(self, function: Any, arguments: tuple[Any, ...], *, holding: Any) -> None:
        """`holding` keeps alive what the arguments point to."""
        self._function, self._arguments, self._holding = function, arguments, holding

    def __call__(self) -> None:
        ensure_signal_stacks()
        _check(self._function, self._function(*self._arguments))


def primitive(
    name: str,
    arguments: tuple[Any, ...],
    arrays: dict[Role, Array],
    post_ops: Sequence[PostOp] = (),
) -> Call:
    """Bind a oneDNN primitive to arrays, compiled for the calling thread's number of threads.

    `arguments` are those of its `primitive_desc_create`, with a role for each memory descriptor.
    """
    given: dict[int, Array] = dict(arrays.items())
    for number, post_op in enumerate(post_ops, 1):
        if post_op.operand is not None:
            given[_POST_OP_ROLES * number + Role.SECOND] = post_op.operand
    layouts = tuple((role, a.itemsize, a.shape, a.strides) for role, a in given.items())
    algorithms = tuple(post_op.algorithm for post_op in post_ops)
    threads = _library_with_gil().omp_get_max_threads()
    return _compiled(name, arguments, layouts, algorithms, threads).bind(given)


class _Handles:
    """The owner of some oneDNN objects, which are destroyed with it."""

    def __init__(self) -> None:
        self._destroyers: list[tuple[Any, c_void_p]] = []

    def new(self, kind: str, *arguments: Any, by: str = "") -> c_void_p:
        handle = c_void_p()
        _call(by or f"{kind}_create", byref(handle), *arguments)
        self._destroyers.append((getattr(_library_with_gil(), f"dnnl_{kind}_destroy"), handle))
        return handle

    def __del__(self) -> None:
        for destroy, handle in reversed(self._destroyers):
            destroy(handle)


class _Argument(ctypes.Structure):
    """oneDNN's `dnnl_exec_arg_t`."""

    _fields_ = (("role", c_int), ("memory", c_void_p))


class _Kernel:
    """A primitive for arrays of certain layouts. Several threads may run it at once."""

    def __init__(
        self, name: str, arguments: tuple[Any, ...], layouts: Any, algorithms: Any, threads: int
    ) -> None:
        """`threads` serves only as a part of the key in `_compiled`."""
        self._handles = _Handles()
        self._layouts = {role: self._memory_desc(*layout) for role, *layout in layouts}
        given = [self._layouts[a] if isinstance(a, Role) else _as_c(a) for a in arguments]
        if name == "reorder":  # It has an engine for each side.
            given = [given[0], _engine(), given[1], _engine()]
        else:
            given.insert(0, _engine())
        given.append(self._attributes(algorithms))
        descriptor = self._handles.new("primitive_desc", *given, by=f"{name}_primitive_desc_create")
        self._primitive = self._handles.new("primitive", descriptor)
        library = _library_with_gil()
        scratch = c_void_p(library.dnnl_primitive_desc_query_md(descriptor, _SCRATCH_QUERY, 0))
        self._layouts[Role.SCRATCH] = scratch
        self._scratch_bytes = library.dnnl_memory_desc_get_size(scratch)

    def bind(self, arrays: dict[int, Array]) -> Call:
        if self._scratch_bytes:
            arrays[Role.SCRATCH] = np.empty(self._scratch_bytes, np.uint8)
        handles = _Handles()
        memories = []
        for role, array in arrays.items():
            address = c_void_p(array.ctypes.data)
            memory = handles.new("memory", self._layouts[role], _engine(), address)
            memories.append(_Argument(role, memory))
        stream = handles.new("stream", _engine(), _IN_ORDER)
        given = (_Argument * len(memories))(*memories)
        arguments = self._primitive, stream, len(given), given
        return Call(onednn().dnnl_primitive_execute, arguments, holding=(self, handles, arrays))

    def _memory_desc(self, size: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> c_void_p:
        vector = c_int64 * 12
        layout = len(shape), vector(*shape), _TYPES[size], vector(*(s // size for s in strides))
        return self._handles.new("memory_desc", *layout, by="memory_desc_create_with_strides")

    def _attributes(self, algorithms: Sequence[int | None]) -> c_void_p:
        attributes, post_ops = self._handles.new("primitive_attr"), self._handles.new("post_ops")
        for number, algorithm in enumerate(algorithms, 1):
            if algorithm is None:
                _call("post_ops_append_sum", post_ops, c_float(1), 0, 0)
            elif operand := self._layouts.get(_POST_OP_ROLES * number + Role.SECOND):
                _call("post_ops_append_binary", post_ops, algorithm, operand)
            else:
                _call("post_ops_append_eltwise", post_ops, algorithm, c_float(1), c_float(0))
        _call("primitive_attr_set_post_ops", attributes, post_ops)
        # The library's own scratchpad belongs to the thread that made the primitive.
        _call("primitive_attr_set_scratchpad_mode", attributes, _OUR_SCRATCH)
        return attributes


# Each batch has new shapes. Kernels that outlive it lie scattered over the heap, and with a
# thousand of them, a run's memory grows by a quarter.
_compiled = lru_cache(128)(_Kernel)


@cache
def _engine() -> c_void_p:
    _call("set_primitive_cache_capacity", 0)  # It would keep the kernels that we let go.
    engine = c_void_p()
    _call("engine_create", byref(engine), _CPU, c_size_t(0))
    return engine


@cache
def _library_with_gil() -> Any:
    """Load oneDNN again, for calls that are too short to be worth releasing the GIL."""
    library = ctypes.PyDLL(onednn()._name)
    library.dnnl_primitive_desc_query_md.restype = c_void_p
    library.dnnl_memory_desc_get_size.restype = c_size_t
    return library


def _as_c(argument: Any) -> Any:
    return c_float(argument) if isinstance(argument, float) else argument


def _call(name: str, *arguments: Any) -> None:
    function = getattr(_library_with_gil(), f"dnnl_{name}")
    _check(function, function(*arguments))


def _check(function: Any, status: int) -> None:
    if status:
        kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        cause = _STATUSES.get(status, f"the status {status}")
        raise kind(f"{function.__name__} gave {cause}. `erniekit doctor` checks this processor.")


def multiply(left: Array, right: Array, result: Array, **options: Any) -> None:
    """Run the matmul of `bind_matmul` once."""
    bind_matmul(left, right, result, **options)()


def bind_matmul(
    left: Array, right: Array, result: Array, *, scale: float = 1, adds: bool = False
) -> Call:
    """Bind a matmul of two matrices of one dtype, perhaps transposed. It sums in float32.

    This is oneDNN's BLAS, which unlike its `matmul` primitive compiles nothing for a new shape.
    """
    assert left.dtype == right.dtype and result.shape == (len(left), right.shape[1])
    (first, *a), (second, *b), (_, *c) = _matrix(left), _matrix(right), _matrix(result)
    arguments = first, second, *result.shape, len(right), scale, *a, *b, adds, *c
    return Call(_gemm(left.itemsize), arguments, holding=(left, right, result))


def multiply_each(left: Array, right: Array, result: Array, *, adds: bool = False) -> None:
    """Multiply two stacks of float32 matrices, one pair at a time."""
    (first, a, lda), (second, b, ldb), (_, c, ldc) = (_matrix(s[0]) for s in (left, right, result))
    gemm, form = _gemm(4), (first, second, *result.shape[1:], right.shape[1], 1)
    ensure_signal_stacks()
    for _ in range(len(result)):
        _check(gemm, gemm(*form, a, lda, b, ldb, adds, c, ldc))
        a, b, c = a + left.strides[0], b + right.strides[0], c + result.strides[0]


def _matrix(array: Array) -> tuple[bytes, int, int]:
    """Return BLAS's view of a matrix: the transpose flag, address and leading dimension."""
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
    """Copy between any dtypes and strides, rounding to the nearest value and ties to even."""
    if source.size < _MIN_CAST_VALUES:
        np.copyto(result, source, "unsafe")
    else:
        bind_copy(source, result)()


def bind_copy(source: Array, result: Array) -> Callable[[], None]:
    if source.dtype != result.dtype and not has_instructions(AVX512):
        return partial(np.copyto, result, source, "unsafe")  # oneDNN's is 100 times slower there.
    return primitive("reorder", _ONE_TO_ONE, {Role.SOURCE: source, Role.RESULT: result})


def cast(source: Array, dtype: np.dtype[Any]) -> Array:
    """Return a contiguous array in `dtype`, without a copy if it has that already."""
    if source.dtype == dtype:
        return source
    result = empty(source.shape, dtype)
    copy(source.ravel(), result.ravel())
    return result


def elementwise_multiply(first: Array, second: Array, result: Array, *, adds: bool = False) -> None:
    _bind_binary(_MULTIPLY, first, second, result, [PostOp(None)] if adds else [])()


def _bind_binary(
    algorithm: int, first: Array, second: Array, result: Array, post_ops: list[PostOp]
) -> Call:
    arrays = {Role.SOURCE: first, Role.SECOND: second, Role.RESULT: result}
    return primitive("binary", (algorithm, *arrays), arrays, post_ops)


def bind_swiglu(gate: Array, factor: Array, result: Array) -> Call:
    # Only the kernel for two operands has a fast path for post-ops.
    return _bind_binary(_MAXIMUM, gate, gate, result, [PostOp(_SILU), PostOp(_MULTIPLY, factor)])


def silu_backward(gate: Array, result_grad: Array, result: Array) -> None:
    arrays = {Role.SOURCE_GRAD: result, Role.RESULT_GRAD: result_grad, Role.SOURCE: gate}
    primitive("eltwise_backward", (_SILU, *arrays, 1.0, 0.0, None), arrays)()


def gelu(source: Array, result: Array) -> None:
    arrays = {Role.SOURCE: source, Role.RESULT: result}
    primitive("eltwise_forward", (_FORWARD, _GELU, *arrays, 0.0, 0.0), arrays)()


def bind_softmax(scores: Array, result: Array) -> Call:
    arrays = {Role.SOURCE: scores, Role.RESULT: result}
    return primitive("softmax_forward", (_FORWARD, _SOFTMAX, *arrays, scores.ndim - 1), arrays)


def bind_softmax_backward(weights: Array, grads: Array) -> Callable[[], None]:
    """Bind a call that turns the gradient of softmax's `weights` into its input's, in place."""

    def with_numpy() -> None:
        np.subtract(grads, np.einsum("ij,ij->i", weights, grads)[:, None], grads)
        np.multiply(grads, weights, grads)

    if not has_instructions(AVX512):  # oneDNN's would then take five times as long.
        return with_numpy
    arrays = {Role.SOURCE_GRAD: grads, Role.RESULT_GRAD: grads, Role.RESULT: weights}
    return primitive("softmax_backward", (_SOFTMAX, *arrays, weights.ndim - 1, None), arrays)


def bind_rms_norm(
    rows: Array, squares: Array, weight: Array, epsilon: float, result: Array
) -> Call:
    """Bind RMSNorm, as a LayerNorm that is given a mean of 0 and `squares` as the variance."""
    arrays = {**_statistics(rows, squares, weight), Role.RESULT: result}
    arguments = _FORWARD, *_ONE_TO_ONE, Role.MEAN, epsilon, _GIVEN_STATISTICS | _SCALED
    return primitive("layer_normalization_forward", arguments, arrays)


def rms_norm_backward(
    rows: Array, squares: Array, weight: Array, epsilon: float, result_grad: Array, *results: Array
) -> None:
    """Write the gradients of the rows and of the weight into the two `results`."""
    rows_grad, weight_grad = results
    arrays = {**_statistics(rows, squares, weight), Role.RESULT_GRAD: result_grad}
    arrays |= {Role.SOURCE_GRAD: rows_grad, Role.SCALE_GRAD: weight_grad}
    arguments = _BACKWARD, *_BACKWARDS, Role.SOURCE, Role.MEAN, epsilon, _SCALED, None
    primitive("layer_normalization_backward", arguments, arrays)()
    # LayerNorm's gradient has its mean subtracted and RMSNorm's does not, so add that back.
    means = np.einsum("ij,j->i", result_grad, weight / len(weight)) / np.sqrt(squares + epsilon)
    rows_grad += means[:, None]


def _statistics(rows: Array, squares: Array, weight: Array) -> dict[Role, Array]:
    means = np.zeros_like(squares)
    return {Role.SOURCE: rows, Role.MEAN: means, Role.VARIANCE: squares, Role.SCALE: weight}
