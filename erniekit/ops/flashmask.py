"""Attention by Paddle's FlashMask kernel, for GPU and XPU in half precision."""

from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from erniekit.ops.attention import Attend, Attention, Layout
from erniekit.ops.reference import Ops


def has_flashmask(device: str, dtype: str, head_dim: int) -> bool:
    has_kernel = paddle.base.core._get_all_register_op_kernels("phi").get("flashmask_attention")
    fits = dtype in ("float16", "bfloat16") and head_dim % 8 == 0 and head_dim <= 256
    if not (has_kernel and fits):
        return False
    if device.startswith("gpu"):
        return bool(paddle.device.cuda.get_device_capability()[0] >= 8)
    return device.startswith("xpu")


class FlashMaskOps(Ops):
    attention_name = "flashmask"

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def attention(self, layout: Layout) -> Attention:
        return _FlashMask(layout.visible_until, self._dtype)


class _FlashMask:
    def __init__(self, visible_until: Any, dtype: str) -> None:
        self._dtype = dtype
        self.arrays = {"visible_until": visible_until}

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        vector = tensors["visible_until"].astype("int32").reshape([1, 1, -1, 1])

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            # The kernel takes half precision alone, and autocast does not cast for it.
            parts = (part.astype(self._dtype).unsqueeze(0) for part in (query, key, value))
            attended = functional.flashmask_attention(*parts, vector, causal=True)
            return attended.squeeze(0).astype(value.dtype)

        return attend
