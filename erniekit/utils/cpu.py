"""The processor as Paddle's libraries see it: its threads, its instructions and its heap."""

import contextlib
import ctypes
import mmap
import resource
import sys
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from erniekit.utils.process import host_memory_limit, usable_cores

#: oneDNN's numbers for sets of instructions, each of which includes those before it.
AVX2, AVX512, AVX512_VNNI, AVX512_BF16 = 0x7, 0x27, 0x67, 0xE7
#: The options of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8
_SIGNAL_STACK_BYTES = 1 << 16

_this_thread = threading.local()


def cpu_environment(processes: int) -> dict[str, str]:
    """Return thread and MKL settings for one of `processes` that share a machine.

    Paddle starts with one thread, and its MKL takes a slow generic path on AMD processors.
    """
    environment = {"OMP_NUM_THREADS": str(max(1, usable_cores() // processes))}
    # OpenMP's idle threads would spin for 200 ms, on the cores that our own threads need.
    environment["KMP_BLOCKTIME"] = "1"
    description = Path("/proc/cpuinfo")
    words = set(description.read_text().split()) if description.exists() else set()
    if "AuthenticAMD" in words:
        if {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"} <= words:
            environment["MKL_DEBUG_CPU_TYPE"] = "7"
        elif {"avx2", "fma"} <= words:
            environment["MKL_DEBUG_CPU_TYPE"] = "5"
    return environment


@cache
def bundled(name: str) -> Any:
    """Load a library of Paddle's wheel, or return None if it has none. Import Paddle first."""
    file = Path(str(sys.modules["paddle"].__file__)).with_name("libs") / name
    return ctypes.CDLL(str(file)) if file.exists() else None


def onednn() -> Any:
    """Load oneDNN, or return None if it lacks the bf16 matmul, an undocumented export."""
    library = bundled("libdnnl.so.3")
    return library if hasattr(library, "dnnl_gemm_bf16bf16f32") else None


def openmp() -> Any:
    """Return the library whose OpenMP oneDNN runs on: Intel's, if Paddle's wheel has that."""
    return bundled("libiomp5.so") or onednn()


class _SignalStack(ctypes.Structure):
    """Linux's `stack_t`."""

    _fields_ = (("address", ctypes.c_void_p), ("flags", ctypes.c_int), ("size", ctypes.c_size_t))


def ensure_signal_stacks() -> None:
    """Have signal handlers run on a stack of their own, in this thread and its OpenMP threads.

    oneDNN's matmul points the stack pointer into the heap, so a handler on the ordinary stack
    would overwrite what lies there (github.com/uxlfoundation/oneDNN/issues/4845).
    """
    if not hasattr(_this_thread, "has_signal_stacks"):
        _this_thread.has_signal_stacks = True
        openmp().GOMP_parallel(_install_signal_stack, None, 0, 0)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _install_signal_stack(_: int | None) -> None:
    library, current = ctypes.CDLL(None), _SignalStack()
    library.sigaltstack(None, ctypes.byref(current))
    if not current.size:
        library.malloc.restype = ctypes.c_void_p
        # Never freed, since OpenMP's threads outlive the one that started them.
        if address := library.malloc(_SIGNAL_STACK_BYTES):
            library.sigaltstack(ctypes.byref(_SignalStack(address, 0, _SIGNAL_STACK_BYTES)), None)


def has_instructions(wanted: int) -> bool:
    """Whether oneDNN is present and may use these instructions. `ONEDNN_MAX_CPU_ISA` limits it."""
    return bool(onednn()) and onednn().dnnl_get_effective_cpu_isa() & wanted == wanted


@contextlib.contextmanager
def freed_memory_kept(*, for_long: bool) -> Iterator[None]:
    """Have glibc reuse large blocks. Fresh pages make an element-wise kernel five times slower.

    `for_long` also asks for huge pages.
    """
    library = ctypes.CDLL(None)
    if not hasattr(library, "malloc_trim"):
        yield
        return
    # With one arena, what a thread frees serves the others too.
    for option, value in {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1, _ARENA_MAX: 1}.items():
        library.mallopt(option, value)
    if for_long and _can_reserve_addresses():
        _ask_for_huge_pages(library)
    try:
        yield
    finally:
        # glibc no longer adapts its thresholds, so set the values that it would have reached.
        defaults = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
        for option, value in defaults.items():
            library.mallopt(option, value)
        library.malloc_trim(0)


def _can_reserve_addresses() -> bool:
    """Whether reserving address space is free: no limit counts addresses that are unused."""
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    policy = Path("/proc/sys/vm/overcommit_memory")
    return limits == {resource.RLIM_INFINITY} and policy.exists() and policy.read_text() != "2\n"


def _ask_for_huge_pages(library: Any) -> None:
    """Grow the heap by addresses marked for huge pages, which take no memory until used."""
    size, library.malloc.restype = host_memory_limit(1) // 2, ctypes.c_void_p
    if block := library.malloc(ctypes.c_size_t(size)):
        first = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        library.madvise(first, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        library.free(ctypes.c_void_p(block))
