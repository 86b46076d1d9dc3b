"""What happens to gradients between the backward pass and AdamW, under any sharding."""

import math
from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn.clip import ClipGradBase

from erniekit.config.runtime import Runtime

#: The loss scale doubles after this many steps without an overflow, as in Paddle's GradScaler.
STEPS_TO_DOUBLE = 2000

_Pairs = list[tuple[Tensor, Tensor]]


class GradClipAndScaler(ClipGradBase):
    """Averages over replicas, undoes the loss scale, clips, and holds back an overflow.

    AdamW calls it with the gradients that this rank updates by. Paddle has another clip and scaler
    for each stage, some of which square in half precision or pass over master gradients.
    """

    def __init__(self, max_norm: float, runtime: Runtime, groups: Any) -> None:
        super().__init__()
        self._max_norm, self._shards = max_norm or math.inf, groups.shards
        #: The ranks whose gradients are yet to be averaged with this one's.
        self.replicas = groups.replicas
        self._is_scaled = runtime.compute_dtype == "float16"
        self.loss_scale = runtime.loss_scale if self._is_scaled else 1.0
        self._sound_steps = 0
        #: Whether the last step's update was left out.
        self.overflowed = False
        #: Of the last step's gradient, before clipping.
        self.norm = 0.0

    def state(self) -> dict[str, Any]:
        scale = self.loss_scale if self._is_scaled else None
        return {"loss_scale": scale, "steps_at_loss_scale": self._sound_steps}

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._is_scaled and state["loss_scale"]:
            self.loss_scale = state["loss_scale"]
            self._sound_steps = state.get("steps_at_loss_scale", 0)

    @paddle.no_grad()
    def _dygraph_clip(self, pairs: _Pairs) -> _Pairs:
        for _, gradient in pairs if self.replicas else ():
            paddle.distributed.all_reduce(
                gradient.scale_(1 / self.replicas.nranks), group=self.replicas
            )
        self.norm = norm = self._norm(pairs) / self.loss_scale
        factor = (self._max_norm / norm if norm > self._max_norm else 1) / self.loss_scale
        if self._is_scaled:
            self._adapt_scale(overflowed=not math.isfinite(norm))
        if self.overflowed:
            return []
        for _, gradient in pairs if factor != 1 else ():
            gradient.scale_(factor)
        return pairs

    def _norm(self, pairs: _Pairs) -> float:
        # Stage 3 marks the weights that it leaves whole on every rank. They count once.
        is_first = not self._shards or self._shards.rank == 0
        counted = (g for weight, g in pairs if is_first or not hasattr(weight, "unslice"))
        total = paddle.concat([paddle.zeros([1]), *map(_sum_of_squares, counted)]).sum(keepdim=True)
        if self._shards:
            paddle.distributed.all_reduce(total, group=self._shards)
        return math.sqrt(total.item())

    def _adapt_scale(self, *, overflowed: bool) -> None:
        self.overflowed = overflowed
        self._sound_steps = 0 if overflowed else (self._sound_steps + 1) % STEPS_TO_DOUBLE
        if not self._sound_steps:
            self.loss_scale *= 0.5 if overflowed else 2


def _sum_of_squares(gradient: Tensor) -> Tensor:
    if gradient.place.is_cpu_place():  # Where the kernel below takes longer than AdamW.
        return paddle.matmul(gradient.flatten(), gradient.flatten()).reshape([1])
    return paddle._C_ops.squared_l2_norm(gradient.astype("float32")).reshape([1])
