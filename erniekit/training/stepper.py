"""The optimizer's steps, by PaddleNLP's Trainer. Nothing else imports PaddleNLP.

Its loop keeps mixed precision, sharding and the collectives. It sees one stream of batches
without a length, since it takes epochs to be equally long and leaks gradients between them.
"""

import logging
import math
import random
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)

from erniekit import distributed
from erniekit.data.batches.mixing import random_state
from erniekit.data.batches.stream import Batch, Step, Stream
from erniekit.losses.loss import Loss
from erniekit.models.inputs import HostInput
from erniekit.models.model import Model
from erniekit.quiet import quietly
from erniekit.runs import tensor_state
from erniekit.runtime import Runtime
from erniekit.signals import CRASH_SIGNALS, handlers_kept
from erniekit.training.optimizer import Schedule

# Its import resets these handlers to the system's, whoever had set them.
with quietly(), handlers_kept([signal.SIGTERM, *CRASH_SIGNALS]):
    from paddlenlp.trainer import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
    from paddlenlp.utils.log import logger

logger.logger.setLevel(logging.ERROR)

_Prepared = tuple[Batch, HostInput]


class StepResult(NamedTuple):
    number: int
    step: Step
    metrics: dict[str, float]
    learning_rate: float
    #: Whether any rank had been asked to stop by the time of the update.
    stop_is_wanted: bool


class LossNotFinite(Exception):
    """Raised before the update. The arguments are the step and its loss."""


class Stepper(Trainer):
    def __init__(
        self,
        model: Model,
        *,
        stream: Stream,
        loss: Loss,
        runtime: Runtime,
        schedule: Schedule,
        make_optimizer: Callable[[Any], Any],
        seed: int,
        folder: Path,
    ) -> None:
        """`make_optimizer` takes the rate. The Trainer wants a folder, and writes nothing to it."""
        arguments = _arguments(runtime, stream, folder, seed)
        generators = random.getstate(), np.random.get_state()
        super().__init__(model=model, args=arguments, callbacks=[_Events(self)])
        random.setstate(generators[0])  # It has seeded the program's own.
        np.random.set_state(generators[1])
        self.remove_callback(PrinterCallback)
        self.steps_done = 0
        self._stream, self._loss, self._runtime, self._seed = stream, loss, runtime, seed
        self._schedule, self._length, self._make_optimizer = (
            schedule,
            schedule.length,
            make_optimizer,
        )
        self._sums: Any = 0

    def take_steps(
        self,
        *,
        done: int,
        before: Callable[[], None],
        after_each: Callable[[StepResult], bool],
        wants_stop: Callable[[], bool],
    ) -> None:
        """`before` is called once the optimizer is made and sharded. `after_each` may say stop."""
        self.steps_done = done
        self._before, self._after_each, self._wants_stop = before, after_each, wants_stop
        if done < self._length.total:
            self.train()
        else:  # Resumed from the last step's checkpoint. The loop fails on an empty stream.
            self.create_optimizer_and_scheduler(self._length.total)
            before()

    def tensors(self) -> tensor_state.State:
        """Those that this rank keeps. Only stage 1 narrows AdamW's own list."""
        owned = self._adamw._parameter_list
        if isinstance(stage2 := self.optimizer, GroupShardedOptimizerStage2):
            owned = [p for p in stage2.local_params if stage2.param2rank[p.name] == stage2._rank]
        return tensor_state.state_of(self.model.trained_parameters(), self._adamw, owned)

    def counters(self) -> dict[str, Any]:
        return {
            "step": self.steps_done,
            "schedule_step": self.lr_scheduler.last_epoch,
            "loss_scale": float(self.scaler._scale) if self.do_grad_scaling else None,
        }

    def restore_counters(self, state: Mapping[str, Any]) -> None:
        self.lr_scheduler.step(state["schedule_step"])
        if self.do_grad_scaling and state["loss_scale"]:
            self.scaler.set_init_loss_scaling(state["loss_scale"])

    # The rest are the Trainer's hooks.

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        self.lr_scheduler = paddle.optimizer.lr.LambdaDecay(1.0, self._schedule.rate)
        # `optimizer` gets wrapped for sharding and precision; the state stays in this one.
        self._adamw = self.optimizer = self._make_optimizer(self.lr_scheduler)

    def _load_optimizer_and_scheduler(self, checkpoint: None) -> None:
        self._before()

    def autocast_smart_context_manager(self) -> Any:
        return self._runtime.autocast()

    def get_train_dataloader(self) -> Iterator[_Prepared]:
        batches = self._length.batches()
        return self._stream.consume(batches, partial(self._loss.prepare, self.model))

    def training_step(self, model: Any, inputs: _Prepared) -> Tensor:
        # Padding has to be run only where other ranks wait for its gradients.
        if distributed.world_size() == 1 and inputs[1].is_padding:
            return paddle.zeros([])
        return super().training_step(model, inputs)

    def _prepare_inputs(self, inputs: _Prepared) -> _Prepared:
        batch, _ = inputs
        self._step = batch.step
        # Dropout depends on the place in the data alone, so a resume needs no generator's state.
        key = (self._seed, *batch.position, distributed.rank())
        paddle.seed(int(random_state(*key).randint(1 << 31)))
        return inputs

    def compute_loss(self, model: Any, inputs: _Prepared) -> Tensor:
        batch, uploaded = inputs[0], self.model.upload(inputs[1])
        sums = self._loss.sums(model(uploaded), batch, uploaded.targets)
        self._sums += sums.detach()
        loss = self._loss.metrics(sums, batch.step.counts)["loss"]
        # The Trainer divides by the accumulation, and Paddle averages over the ranks.
        return loss * (self._stream.geometry.accumulation * self._stream.geometry.world_size)

    def _check_loss_valid(self, loss: Tensor) -> None:
        """Runs before each update, so it is also where the ranks pool their sums."""
        pooled = paddle.concat([self._sums, paddle.full([1], float(self._wants_stop()))])
        if distributed.world_size() > 1:
            paddle.distributed.all_reduce(pooled)
        *sums, stoppers = pooled.tolist()
        self._sums = 0
        loss.zero_()  # The Trainer's own running total, which nothing else resets.
        metrics = self._loss.metrics(sums, self._step.counts)
        if not math.isfinite(metrics["loss"]):
            raise LossNotFinite(self._step, metrics["loss"])
        rate = self.lr_scheduler.last_lr
        self._length.advance(self.steps_done + 1)
        self._result = StepResult(self.steps_done + 1, self._step, metrics, rate, stoppers > 0)

    def finish_step(self) -> None:
        self.steps_done += 1
        stops = self._after_each(self._result)
        self.control.should_training_stop |= stops or self.steps_done >= self._length.total


class _Events(TrainerCallback):
    def __init__(self, trainer: Stepper) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.global_step = self._trainer.steps_done

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.finish_step()


def _arguments(runtime: Runtime, stream: Stream, folder: Path, seed: int) -> Any:
    ranks = distributed.world_size()
    if (degree := runtime.sharding_group(ranks)) > 1:
        # TrainingArguments would do this, but not once the ranks have joined, as ours have.
        strategy = paddle.distributed.fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": ranks // degree, "sharding_degree": degree}
        paddle.distributed.fleet.init(is_collective=True, strategy=strategy)
    return TrainingArguments(
        output_dir=str(folder),
        device=runtime.device.partition(":")[0],
        seed=seed,
        max_steps=sys.maxsize,  # We stop it, since a long run's length is not known at first.
        per_device_train_batch_size=stream.geometry.batch_size,
        gradient_accumulation_steps=stream.geometry.accumulation,
        recompute=runtime.recompute,
        bf16=runtime.compute_dtype == "bfloat16",
        fp16=runtime.compute_dtype == "float16",
        fp16_opt_level=runtime.amp_level,
        amp_master_grad=runtime.master_grad,
        scale_loss=runtime.loss_scale,
        sharding="" if runtime.sharding == "none" else runtime.sharding,
        sharding_parallel_degree=runtime.sharding_degree,
        offload_optim=runtime.offload,
        release_grads=runtime.device == "cpu",
        ddp_find_unused_parameters=False,
        # The data's order, logging, evaluation and saving are ours.
        ignore_data_skip=True,
        logging_strategy="no",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        unified_checkpoint=False,
    )
