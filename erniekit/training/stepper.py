"""PaddleNLP's Trainer, fed by a reader's plan.

Its loop keeps mixed precision, sharding and the collectives. It sees one stream of batches
without a length, since it takes epochs to be equally long and leaks gradients between them.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)
from paddlenlp.trainer import PrinterCallback, Trainer, TrainerCallback

from erniekit import distributed
from erniekit.config import FinetuningArguments
from erniekit.data.batches.forest import IGNORE
from erniekit.data.batches.mixing import random_state
from erniekit.data.batches.stream import Batch, Step
from erniekit.errors import ErnieKitError
from erniekit.losses.preference import Objective
from erniekit.messages import some_of
from erniekit.models.decoder import Decoder
from erniekit.readers.base import BaseReader
from erniekit.training.optimizer import make_optimizer, make_schedule

#: Called after each update with its number, packs and metrics, and whether any rank wants to stop.
AfterStep = Callable[[int, Step, dict[str, float], bool], None]


class PlanTrainer(Trainer):
    def __init__(
        self,
        decoder: Decoder,
        arguments: Any,
        *,
        run: FinetuningArguments,
        reader: BaseReader,
        objective: Objective,
        steps_done: int,
        restore: Callable[[], None],
        after_step: AfterStep,
    ) -> None:
        """`restore` is called once the optimizer is made and sharded, before the first step."""
        super().__init__(model=decoder, args=arguments, callbacks=[_Events(self)])
        self.remove_callback(PrinterCallback)
        self.stop_requested = False
        self.steps_done = steps_done
        self._run, self._reader, self._objective = run, reader, objective
        self._feed = reader.as_stream()
        self._restore, self._after_step = restore, after_step
        self._sums: Any = 0

    def take_remaining_steps(self) -> None:
        if self.steps_done < self.args.max_steps:
            self.train()
        else:  # Resumed from the last step's checkpoint. The loop fails on an empty stream.
            self.create_optimizer_and_scheduler(self.args.max_steps)
            self._restore()

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        self.lr_scheduler = make_schedule(self._run, num_training_steps)
        #: `optimizer` gets wrapped for sharding and precision; the state stays in this one.
        self.adamw = self.optimizer = make_optimizer(self.model, self._run, self.lr_scheduler)

    @property
    def owned_parameters(self) -> list[Tensor]:
        """Those whose optimizer state this rank keeps. Only stage 1 narrows AdamW's own list."""
        if isinstance(stage2 := self.optimizer, GroupShardedOptimizerStage2):
            return [p for p in stage2.local_params if stage2.param2rank[p.name] == stage2._rank]
        return self.adamw._parameter_list

    def _load_optimizer_and_scheduler(self, checkpoint: None) -> None:
        self._restore()

    def get_train_dataloader(self) -> Iterator[Batch]:
        count = (self.args.max_steps - self.steps_done) * self._feed.geometry.accumulation
        batches = itertools.islice(self._feed.endless_batches(), count)
        return (batch for batch, _ in self._feed.consume(batches, id))

    def training_step(self, model: Any, batch: Batch) -> Tensor:
        # Padding has to be run only where other ranks wait for its gradients.
        if distributed.world_size() == 1 and (batch.forest.labels == IGNORE).all():
            return paddle.zeros([])
        return super().training_step(model, batch)

    def _prepare_inputs(self, batch: Batch) -> Batch:
        self._step = batch.step
        # Dropout depends on the place in the data alone, so a resume needs no generator's state.
        key = (self._run.seed, *batch.position, distributed.rank())
        paddle.seed(int(random_state(*key).randint(1 << 31)))
        return batch

    def compute_loss(self, model: Any, batch: Batch) -> Tensor:
        scores = model(batch.forest)
        sums = self._objective.sums(scores, batch)
        self._sums += sums.detach()
        loss = self._objective.metrics(sums, batch.step.counts)["loss"]
        # The Trainer divides by the accumulation, and Paddle averages over the ranks.
        return loss * (self._feed.geometry.accumulation * self._feed.geometry.world_size)

    def _check_loss_valid(self, loss: Tensor) -> None:
        """Runs before each update, so it is also where the ranks pool their sums."""
        pooled = paddle.concat([self._sums, paddle.full([1], float(self.stop_requested))])
        if distributed.world_size() > 1:
            paddle.distributed.all_reduce(pooled)
        *sums, stoppers = pooled.tolist()
        self._sums, self._stopping = 0, stoppers > 0
        self._metrics = self._objective.metrics(sums, self._step.counts)
        loss.zero_()  # The Trainer's own running total, which nothing else resets.
        if not np.isfinite(self._metrics["loss"]):
            number, rows = self.steps_done + 1, some_of(self._feed.places(self._step), 40)
            raise ErnieKitError(
                f"The loss of step {number} is {self._metrics['loss']}, so the run stops before "
                f"it spoils a checkpoint. The step's rows: {rows}. "
                f"See them with `erniekit preview CONFIG --step {number}`, or lower learning_rate."
            )

    def finish_step(self) -> None:
        self.steps_done += 1
        self._after_step(self.steps_done, self._step, self._metrics, self._stopping)
        self.control.should_training_stop |= self._stopping


class _Events(TrainerCallback):
    def __init__(self, trainer: PlanTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.global_step = self._trainer.steps_done

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.finish_step()
