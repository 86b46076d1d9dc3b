"""The set of operations for a device. A model gets one as it is loaded, and keeps it."""

from erniekit.ops.card import CardOps, fused_kernels
from erniekit.ops.cpu.tuned import CpuOps
from erniekit.ops.reference import Ops
from erniekit.runtime import Runtime


def choose_ops(runtime: Runtime, head_dim: int) -> Ops:
    if runtime.device == "cpu":
        return CpuOps() if runtime.compute_dtype == "float32" else Ops()
    return CardOps(fused_kernels(runtime, head_dim), runtime.compute_dtype)
