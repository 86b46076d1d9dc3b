"""The CPU's set of operations in float32, on Paddle's own kernels."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from erniekit.ops import reference
from erniekit.ops.attention import Attention, AttentionLayout
from erniekit.ops.cpu import experts, kernels, mkl, towers, widening
from erniekit.ops.cpu import head as tuned_head
from erniekit.ops.cpu.blocks import BlockAttention
from erniekit.ops.token_dispatch import ExpertSpan, TokenDispatch


class CpuOps(reference.Ops):
    ways = dict.fromkeys(reference.Ops.ways, "tuned") | {"attention": "blocks"}

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.dtype != paddle.bfloat16:
            return super().linear(hidden, weight, bias)
        result = widening.Product.apply(hidden, weight)
        return result if bias is None else result + bias

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if hidden.ndim == 2 and not paddle.is_grad_enabled():
            return kernels.rms_norm(hidden, weight, epsilon)
        if hidden.ndim == 2:
            return kernels.RMSNorm.apply(hidden, weight, epsilon)
        return self.rms_norm(hidden.flatten(0, -2), weight, epsilon).reshape(hidden.shape)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return (kernels.SwiGLU.apply if paddle.is_grad_enabled() else kernels.swiglu)(gate, up)

    def swiglu_slopes(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.swiglu_grads(gate, up)

    def rope(self, cos: Tensor, sin: Tensor, *, interleaved: bool) -> reference.Rotate:
        dim = cos.shape[1]

        @cache
        def tables(heads: int) -> tuple[Tensor, ...]:
            """A row for each head, since broadcasting one in every layer is slower."""
            rows = (table.tile([1, heads]).reshape([-1, dim]) for table in (cos, sin))
            return *rows, swap_matrix(dim, interleaved)

        def rotate(heads: Tensor) -> Tensor:
            rotated = self._rotated(heads.reshape([-1, dim]), tables(heads.shape[1]))
            return rotated.reshape(heads.shape)

        return lambda query, key: (rotate(query), rotate(key))

    def _rotated(self, rows: Tensor, tables: tuple[Tensor, ...]) -> Tensor:
        return kernels.Rotate.apply(rows, tables)

    def attention(self, layout: AttentionLayout) -> Attention:
        return BlockAttention(layout)

    def tower_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if paddle.is_grad_enabled() or not mkl.library():
            return super().tower_attention(query, key, value)
        return towers.attention(query, key, value)

    def side_by_side(
        self,
        compute: Callable[[Any], Tensor],
        jobs: Sequence[Any],
        sizes: Sequence[int],
        *,
        steady: bool,
    ) -> list[Tensor]:
        way = towers.side_by_side if mkl.library() else super().side_by_side
        return way(compute, jobs, sizes, steady=steady)

    def sum_by_token(
        self, routes: TokenDispatch, compute: Callable[[ExpertSpan, Tensor], Tensor]
    ) -> Tensor:
        return experts.sum_by_token(routes, compute)

    def cast(self, weight: Tensor, dtype: paddle.dtype) -> Tensor:
        return widening.widened(weight) if weight.dtype == paddle.bfloat16 else weight

    def label_scores(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        slices = self.chunks(hidden.shape[0], head.shape[0])
        chunks = [(rows, labels[rows].unsqueeze(1)) for rows in slices]
        kept = tuned_head.KEPT_CHUNKS if paddle.is_grad_enabled() else 0
        return tuned_head.Head.apply(hidden, head, chunks, kept)

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        if 10 < hidden.shape[0] < 64:  # For these, MKL is twice as fast the other way round.
            return paddle.matmul(head, hidden, transpose_y=True).transpose([1, 0]).contiguous()
        return super().logits(hidden, head)

    def _results(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        _, scores, gaps = tuned_head.judged(logits, labels)
        return scores.flatten(), (gaps == 0).astype("float32").flatten()


@cache
def swap_matrix(dim: int, interleaved: bool) -> Tensor:
    channels = np.arange(dim)
    first, second = channels.reshape(-1, 2).T if interleaved else channels.reshape(2, -1)
    swap = np.zeros((dim, dim), np.float32)
    swap[second, first], swap[first, second] = -1, 1
    return paddle.to_tensor(swap)
