"""The set of operations for a device. A model gets one as it is loaded, and keeps it."""

from erniekit.ops.cpu.tuned import CpuOps
from erniekit.ops.flashmask import FlashMaskOps, has_flashmask
from erniekit.ops.reference import Ops


def choose_ops(device: str, dtype: str, head_dim: int) -> Ops:
    """`dtype` is what products are computed in."""
    if device == "cpu" and dtype == "float32":
        return CpuOps()
    return FlashMaskOps(dtype) if has_flashmask(device, dtype, head_dim) else Ops()
