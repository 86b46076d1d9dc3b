"""AdamW with ERNIEKit's schedule and layer-wise rates."""

import math
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from erniekit.config import FinetuningArguments
from erniekit.data.batches.length import Length
from erniekit.models.model import Model


@dataclass(frozen=True, kw_only=True)
class Schedule:
    length: Length
    warmup: int
    curve: str
    peak: float
    floor: float

    @classmethod
    def of(cls, run: FinetuningArguments, length: Length) -> "Schedule":
        return cls(
            length=length,
            warmup=run.warmup_steps or math.ceil(run.warmup_ratio * length.as_planned()),
            curve=run.lr_scheduler_type,
            peak=run.learning_rate,
            floor=min(run.min_lr, run.learning_rate),
        )

    def rate(self, step: int) -> float:
        """Of the step that follows `step` finished ones."""
        if step < self.warmup:
            return self.peak * step / self.warmup
        progress = min(1, (step - self.warmup) / max(1, self.length.total - self.warmup))
        left = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.floor + (self.peak - self.floor) * left.get(self.curve, 1)


def make_adamw(model: Model, run: FinetuningArguments, rate: Any) -> Any:
    parameters, depths = model.trained_parameters(), model.depths()
    bound = run.layerwise_lr_decay_bound
    for path, parameter in parameters.items():
        # AdamW's own lr_ratio does not exist on the CPU. LoRA+ uses this attribute too.
        parameter.optimize_attr["learning_rate"] *= bound + (1 - bound) * depths[path]
    decayed = {parameter.name for parameter in parameters.values() if parameter.ndim > 1}
    on_cpu = model.head_weight.place.is_cpu_place()
    clip = _InPlaceClip if on_cpu else paddle.nn.ClipGradByGlobalNorm
    return paddle.optimizer.AdamW(
        learning_rate=rate,
        beta1=run.adam_beta1,
        beta2=run.adam_beta2,
        epsilon=run.adam_epsilon,
        parameters=list(parameters.values()),
        weight_decay=run.weight_decay,
        apply_decay_param_fun=decayed.__contains__,
        grad_clip=clip(run.max_grad_norm) if run.max_grad_norm else None,
        multi_precision=model.head_weight.dtype != paddle.float32,
    )


class _InPlaceClip(paddle.nn.ClipGradByGlobalNorm):
    """On the CPU, Paddle's own clip copies every gradient and takes longer than AdamW."""

    def _dygraph_clip(self, pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        flat = (gradient.flatten() for _, gradient in pairs)
        norm = math.sqrt(sum(float(paddle.matmul(values, values)) for values in flat))
        if norm > self.clip_norm:
            for _, gradient in pairs:
                gradient.scale_(self.clip_norm / norm)
        return pairs
