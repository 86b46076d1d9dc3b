"""AdamW with ERNIEKit's schedule and layer-wise rates."""

import math
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from erniekit.config import FinetuningArguments
from erniekit.config.runtime import Runtime
from erniekit.data.batching.step_counter import StepCounter
from erniekit.models.model import Model
from erniekit.training.grad_clipping import GradClipAndScaler

#: The kinds of state that are one number for a whole weight.
POWERS = ("beta1_pow_acc", "beta2_pow_acc")
_MOMENTS = ("moment1", "moment2")
#: Stage 3 puts this before a weight's name, to name a rank's slice of it.
SLICE = "slice@"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    length: StepCounter
    warmup: int
    curve: str
    peak: float
    floor: float

    @classmethod
    def of(cls, run: FinetuningArguments, length: StepCounter) -> "Schedule":
        assert run.lr_scheduler_type and run.learning_rate is not None, "Defaults are chosen first."
        return cls(
            length=length,
            warmup=run.warmup_steps or math.ceil((run.warmup_ratio or 0) * length.as_planned()),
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


class AdamW(paddle.optimizer.AdamW):
    """With `offload`, a weight's state is on the device only for that weight's update."""

    def __init__(
        self,
        model: Model,
        run: FinetuningArguments,
        runtime: Runtime,
        schedule: Schedule,
        gate: GradClipAndScaler,
    ) -> None:
        parameters, depths = model.trained_parameters(), model.depths()
        bound = run.layerwise_lr_decay_bound
        for path, parameter in parameters.items():
            # AdamW's own lr_ratio does not exist on the CPU. LoRA+ uses this attribute too.
            parameter.optimize_attr["learning_rate"] *= bound + (1 - bound) * depths[path]
        decayed = {parameter.name for parameter in parameters.values() if parameter.ndim > 1}
        self.gate, self._offloads = gate, runtime.offload
        self.rates = paddle.optimizer.lr.LambdaDecay(1.0, schedule.rate)
        has_masters = runtime.weight_dtype != "float32"
        self.kinds = (*["master_weights"] * has_masters, *_MOMENTS, *POWERS)
        super().__init__(
            learning_rate=self.rates,
            beta1=run.adam_beta1,
            beta2=run.adam_beta2,
            epsilon=run.adam_epsilon,
            parameters=list(parameters.values()),
            weight_decay=run.weight_decay,
            apply_decay_param_fun=lambda name: name.removeprefix(SLICE) in decayed,
            grad_clip=gate,
            multi_precision=has_masters,
        )

    def state_of(self, weight: Tensor) -> dict[str, Tensor]:
        """By kind. Paddle makes it on the first step, which is too late for a resume."""
        is_new = weight.name not in self._already_create_accumulator
        block = paddle.base.framework.default_main_program().global_block()
        super()._create_accumulators(block, [weight])
        state = {kind: self._get_accumulator_master(kind, weight) for kind in _MOMENTS + POWERS}
        if weight.name in self._master_weights:
            state["master_weights"] = self._master_weights[weight.name]
        if is_new and self._offloads:
            _move(state, paddle.CPUPlace())
        return state

    def _create_accumulators(self, block: Any, weights: list[Tensor]) -> None:
        for weight in weights:
            if weight.name not in self._already_create_accumulator:
                self.state_of(weight)

    def _append_optimize_op(self, block: Any, pair: tuple[Tensor, Tensor]) -> None:
        away = self.state_of(pair[0]) if self._offloads else {}
        _move(away, pair[0].place)
        super()._append_optimize_op(block, pair)
        _move(away, paddle.CPUPlace())


def _move(state: dict[str, Tensor], place: Any) -> None:
    for kind, tensor in state.items():
        if kind not in POWERS:
            tensor._copy_to(place, True)._share_buffer_to(tensor)
