"""bfloat16 on a processor without it. With AVX-512, oneDNN emulates it. Otherwise, we do."""

import numpy as np

from erniekit.config import runtime
from erniekit.ops.cpu import attention, onednn
from erniekit.ops.cpu.arrays import BFLOAT16, FLOAT32
from erniekit.utils import cpu


def emulate(replace=setattr):
    replace(runtime, "AVX512_BF16", cpu.AVX2)
    if cpu.has_instructions(cpu.AVX512):
        return
    bind_matmul = onednn.bind_matmul

    def upcasting(left, right, result, **options):
        assert left.dtype == right.dtype
        if left.dtype == FLOAT32:
            return bind_matmul(left, right, result, **options)
        return lambda: bind_matmul(left.astype(FLOAT32), right.astype(FLOAT32), result, **options)()

    def rounding(scores, result):
        if result.dtype != BFLOAT16:
            return onednn.bind_softmax(scores, result)
        in_float32 = np.empty_like(scores)
        softmax = onednn.bind_softmax(scores, in_float32)
        return lambda: softmax() or np.copyto(result, in_float32, "unsafe")

    replace(onednn, "bind_matmul", upcasting)
    replace(attention, "bind_matmul", upcasting)
    replace(attention, "bind_softmax", rounding)
