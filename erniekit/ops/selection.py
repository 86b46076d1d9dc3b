"""The set of operations for a device. A model gets one as it is loaded, and keeps it."""

from erniekit.config.runtime import Runtime
from erniekit.ops.cpu.onednn_tuned import OneDnnOps
from erniekit.ops.cpu.tuned import CpuOps
from erniekit.ops.fused import FusedOps, fused_kernels
from erniekit.ops.reference import Ops
from erniekit.utils.cpu import AVX2, has_instructions


def choose_ops(runtime: Runtime, head_dim: int) -> Ops:
    if runtime.device == "cpu":
        return OneDnnOps(runtime.compute_dtype) if has_instructions(AVX2) else CpuOps()
    return FusedOps(fused_kernels(runtime, head_dim), runtime.compute_dtype)
