"""The oneDNN library in Paddle's wheel, called on arrays' own memory.

Eager Paddle never picks its kernels. They know bfloat16, and all of them use every thread.
The numbers here are those of `dnnl_types.h`, which hold for all of version 3.
"""

import ctypes
import enum
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from erniekit.cpu import onednn
from erniekit.ops.cpu.arrays import Array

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
