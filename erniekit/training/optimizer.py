"""The update: the learning rate schedule, gradient clipping with fp16 loss scaling, and AdamW."""

import math
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.communication.group import Group
from paddle.nn.clip import ClipGradBase

from erniekit.config import FinetuningArguments
from erniekit.config.runtime import Runtime
from erniekit.data.batching.step_counter import StepCounter
from erniekit.models.model import Model

#: The kinds of optimizer state that are one number for a whole weight.
BETA_POWERS = ("beta1_pow_acc", "beta2_pow_acc")
_MOMENTS = ("moment1", "moment2")
#: Stage 3 puts this before a weight's name, to name a rank's slice of it.
SLICE_PREFIX = "slice@"
#: The loss scale doubles after this many steps without an overflow, as in Paddle's GradScaler.
STEPS_TO_DOUBLE = 2000

_WeightsAndGrads = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True, kw_only=True)
class LRSchedule:
    """ERNIEKit's schedule: a linear warm-up, and then a linear, cosine or no decay to `min_lr`."""

    step_counter: StepCounter
    warmup_steps: int
    decay: str
    max_lr: float
    min_lr: float

    @classmethod
    def from_args(cls, args: FinetuningArguments, step_counter: StepCounter) -> "LRSchedule":
        assert args.lr_scheduler_type and args.learning_rate is not None, "Defaults come first."
        ratio = args.warmup_ratio or 0
        return cls(
            step_counter=step_counter,
            warmup_steps=args.warmup_steps or math.ceil(ratio * step_counter.planned_total()),
            decay=args.lr_scheduler_type,
            max_lr=args.learning_rate,
            min_lr=min(args.min_lr, args.learning_rate),
        )

    def learning_rate(self, step: int) -> float:
        """Return the learning rate of the step that follows `step` finished ones."""
        if step < self.warmup_steps:
            return self.max_lr * step / self.warmup_steps
        decay_steps = max(1, self.step_counter.total - self.warmup_steps)
        progress = min(1, (step - self.warmup_steps) / decay_steps)
        left = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.min_lr + (self.max_lr - self.min_lr) * left.get(self.decay, 1)


class GradClipAndScaler(ClipGradBase):
    """Averages gradients over replicas, unscales and clips them, and skips an fp16 overflow.

    AdamW calls it with the gradients that this rank updates by, under any sharding. Paddle has
    another clip and scaler for each stage, some of which square in half precision or ignore master
    gradients.

    Attributes:
        replicas: The ranks whose gradients are yet to be averaged with this one's.
        overflowed: Whether the last step's update was skipped.
        grad_norm: The norm of the last step's gradient, before clipping.
    """

    def __init__(
        self, max_norm: float, runtime: Runtime, shards: Group | None, replicas: Group | None
    ) -> None:
        super().__init__()
        self._max_norm = max_norm or math.inf
        self._shards, self.replicas = shards, replicas
        self.is_scaling = runtime.compute_dtype == "float16"
        self.loss_scale = runtime.loss_scale if self.is_scaling else 1.0
        self.steps_at_loss_scale = 0
        self.overflowed = False
        self.grad_norm = 0.0

    def restore(self, loss_scale: float | None, steps_at_loss_scale: int) -> None:
        """Take over a checkpoint's loss scale, if both it and this run are in fp16."""
        if self.is_scaling and loss_scale:
            self.loss_scale, self.steps_at_loss_scale = loss_scale, steps_at_loss_scale

    @paddle.no_grad()
    def _dygraph_clip(self, pairs: _WeightsAndGrads) -> _WeightsAndGrads:
        """Scale the gradients in place, and return those to update by. Paddle calls this."""
        if self.replicas:
            for _, gradient in pairs:
                gradient.scale_(1 / self.replicas.nranks)
                paddle.distributed.all_reduce(gradient, group=self.replicas)
        self.grad_norm = norm = self._global_norm(pairs) / self.loss_scale
        factor = (self._max_norm / norm if norm > self._max_norm else 1) / self.loss_scale
        if self.is_scaling:
            self.overflowed = not math.isfinite(norm)
            self._update_loss_scale()
        if self.overflowed:
            return []
        if factor != 1:
            for _, gradient in pairs:
                gradient.scale_(factor)
        return pairs

    def _global_norm(self, pairs: _WeightsAndGrads) -> float:
        # Stage 3 marks the weights that it leaves whole on every rank. They count once.
        is_first = not self._shards or self._shards.rank == 0
        counted = (g for weight, g in pairs if is_first or not hasattr(weight, "unslice"))
        total = paddle.concat([paddle.zeros([1]), *map(_sum_of_squares, counted)]).sum(keepdim=True)
        if self._shards:
            paddle.distributed.all_reduce(total, group=self._shards)
        return math.sqrt(total.item())

    def _update_loss_scale(self) -> None:
        self.steps_at_loss_scale += 1
        if self.overflowed or self.steps_at_loss_scale >= STEPS_TO_DOUBLE:
            self.loss_scale *= 0.5 if self.overflowed else 2
            self.steps_at_loss_scale = 0


def _sum_of_squares(gradient: Tensor) -> Tensor:
    if gradient.place.is_cpu_place():  # There, the kernel below takes longer than AdamW.
        return paddle.matmul(gradient.flatten(), gradient.flatten()).reshape([1])
    return paddle._C_ops.squared_l2_norm(gradient.astype("float32")).reshape([1])


class AdamW(paddle.optimizer.AdamW):
    """Paddle's AdamW with layer-wise learning rates and optimizer offload.

    With `offload_optim`, a weight's state is on the device only for that weight's update.
    """

    def __init__(
        self,
        model: Model,
        args: FinetuningArguments,
        runtime: Runtime,
        schedule: LRSchedule,
        scaler: GradClipAndScaler,
    ) -> None:
        parameters, depths = model.trained_parameters(), model.depths()
        bound = args.layerwise_lr_decay_bound
        for path, parameter in parameters.items():
            # AdamW's own lr_ratio does not exist on the CPU. LoRA+ uses this attribute too.
            parameter.optimize_attr["learning_rate"] *= bound + (1 - bound) * depths[path]
        # The biases of a layer's experts are stacked into a matrix.
        decayed = {
            p.name for path, p in parameters.items() if p.ndim > 1 and not path.endswith("bias")
        }
        self.scaler, self._offloads = scaler, runtime.offload
        self.lr_scheduler = paddle.optimizer.lr.LambdaDecay(1.0, schedule.learning_rate)
        has_masters = runtime.weight_dtype != "float32"
        self.state_kinds = [*_MOMENTS, *BETA_POWERS]
        if has_masters:
            self.state_kinds.insert(0, "master_weights")
        super().__init__(
            learning_rate=self.lr_scheduler,
            beta1=args.adam_beta1,
            beta2=args.adam_beta2,
            epsilon=args.adam_epsilon,
            parameters=list(parameters.values()),
            weight_decay=args.weight_decay,
            apply_decay_param_fun=lambda name: name.removeprefix(SLICE_PREFIX) in decayed,
            grad_clip=scaler,
            multi_precision=has_masters,
        )

    def get_state(self, weight: Tensor) -> dict[str, Tensor]:
        """Return a weight's optimizer state by kind, and create it if there is none.

        Paddle would create it in the first step, which is too late for a resume.
        """
        is_new = weight.name not in self._already_create_accumulator
        block = paddle.base.framework.default_main_program().global_block()
        super()._create_accumulators(block, [weight])
        state = {k: self._get_accumulator_master(k, weight) for k in _MOMENTS + BETA_POWERS}
        if weight.name in self._master_weights:
            state["master_weights"] = self._master_weights[weight.name]
        if is_new and self._offloads:
            _move(state, paddle.CPUPlace())
        return state

    def _create_accumulators(self, block: Any, weights: list[Tensor]) -> None:
        for weight in weights:
            if weight.name not in self._already_create_accumulator:
                self.get_state(weight)

    def _append_optimize_op(self, block: Any, pair: tuple[Tensor, Tensor]) -> None:
        offloaded = self.get_state(pair[0]) if self._offloads else {}
        _move(offloaded, pair[0].place)
        super()._append_optimize_op(block, pair)
        _move(offloaded, paddle.CPUPlace())


def _move(state: dict[str, Tensor], place: Any) -> None:
    for kind, tensor in state.items():
        if kind not in BETA_POWERS:
            tensor._copy_to(place, True)._share_buffer_to(tensor)
