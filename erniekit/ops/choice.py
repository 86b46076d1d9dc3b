"""The set of operations for a device. A model gets one as it is loaded, and keeps it."""

from erniekit.cpu import AVX2, has_instructions
from erniekit.ops.card import CardOps, fused_kernels
from erniekit.ops.cpu.tuned import CpuOps
from erniekit.ops.onednn.tuned import OneDnnOps
from erniekit.ops.reference import Ops
from erniekit.runtime import Runtime


def choose_ops(runtime: Runtime, head_dim: int) -> Ops:
    if runtime.device == "cpu":
        return OneDnnOps(runtime.compute_dtype) if has_instructions(AVX2) else CpuOps()
    return CardOps(fused_kernels(runtime, head_dim), runtime.compute_dtype)
