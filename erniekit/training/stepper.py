"""The optimizer's steps: forward and backward passes over a step's batches, and the update."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from erniekit import distributed
from erniekit.data.batches.length import Length
from erniekit.data.batches.mixing import random_state
from erniekit.data.batches.stream import Batch, Step, Stream
from erniekit.losses.loss import Loss
from erniekit.losses.side import Passes, SideLosses
from erniekit.models.inputs import HostInput, ModelInput
from erniekit.models.routing import Watch
from erniekit.training.sharding.unsharded import Unsharded


class StepResult(NamedTuple):
    number: int
    step: Step
    metrics: dict[str, float]
    learning_rate: float
    gradient_norm: float
    #: Whether any rank had been asked to stop by the time of the update.
    stop_is_wanted: bool


class LossNotFinite(Exception):
    """Raised before the update. The arguments are the step and its loss."""


class Stepper:
    def __init__(
        self,
        sharding: Unsharded,
        *,
        stream: Stream,
        loss: Loss,
        side_losses: Callable[[], SideLosses],
        length: Length,
        seed: int,
    ) -> None:
        self._sharding, self._model = sharding, sharding.model
        self._rates, self._gate = sharding.adamw.rates, sharding.adamw.gate
        self._stream, self._loss, self._length, self._seed = stream, loss, length, seed
        self._side_losses, self.steps_done = side_losses, 0

    def steps(self, wants_stop: Callable[[], bool]) -> Generator[StepResult, None, None]:
        """Takes each step as it is asked for, to the run's end."""
        prepare = partial(self._loss.prepare, self._model)
        with contextlib.closing(self._stream.consume(self._length.batches(), prepare)) as batches:
            for first in batches:
                side = self._side_losses()
                passes = side.surveyed(
                    self._surveyed(_rest_of_step(first, batches)), self._rehearse
                )
                sums: Any = sum(self._add_gradients(*one, side) for one in passes)
                yield self._update(first[0].step, sums, side, wants_stop())

    def counters(self) -> dict[str, Any]:
        schedule_step = self._rates.last_epoch
        return {"step": self.steps_done, "schedule_step": schedule_step, **self._gate.state()}

    def restore_counters(self, state: Mapping[str, Any]) -> None:
        self.steps_done = state["step"]
        self._rates.step(state["schedule_step"])
        self._gate.restore(state)

    def _surveyed(self, passes: Passes) -> Passes:
        if self._loss.needs_survey:
            passes = list(passes)
            with self._sharding.runtime.autocast():
                self._loss.survey(self._model, (batch for batch, _ in passes))
        return passes

    def _add_gradients(self, batch: Batch, prepared: HostInput, side: SideLosses) -> Tensor:
        """Returns the loss's sums over the batch."""
        inputs = self._begin_pass(batch, prepared, side.watch(prepared))
        with self._sharding.passing(is_last=not batch.position.packs_into_step):
            with self._sharding.runtime.autocast():
                sums = self._loss.sums(self._sharding.wrapped(inputs), batch, inputs.targets)
            loss = self._loss.metrics(sums, batch.step.counts)["loss"]
            # The gradients get averaged over the ranks.
            side.settle(scale := distributed.world_size() * self._gate.loss_scale)
            (loss * scale).backward()
        return sums.detach()

    def _rehearse(self, batch: Batch, prepared: HostInput, watch: Watch) -> None:
        with paddle.no_grad(), self._sharding.runtime.autocast():
            self._model.hidden_states(self._begin_pass(batch, prepared, watch))

    def _begin_pass(self, batch: Batch, prepared: HostInput, watch: Watch | None) -> ModelInput:
        # Dropout depends on the place in the data alone, so a resume needs no generator's state.
        key = (self._seed, *batch.position, distributed.rank())
        paddle.seed(int(random_state(*key).randint(1 << 31)))
        if not self._model.training:
            self._sharding.wrapped.train()
        return self._model.upload(prepared)._replace(watch=watch)

    def _update(
        self, step: Step, own_sums: Tensor, side: SideLosses, wants_stop: bool
    ) -> StepResult:
        pooled = paddle.concat([own_sums, paddle.full([1], float(wants_stop))])
        if distributed.world_size() > 1:
            paddle.distributed.all_reduce(pooled)
        *sums, stoppers = pooled.tolist()
        metrics, rate = self._loss.metrics(sums, step.counts), self._rates.last_lr
        if not math.isfinite(metrics["loss"]):
            raise LossNotFinite(step, metrics["loss"])
        metrics |= side.metrics()
        self._sharding.update()
        self.steps_done += 1
        self._length.advance(self.steps_done)
        if not self._gate.overflowed:
            self._rates.step()
        return StepResult(self.steps_done, step, metrics, rate, self._gate.norm, stoppers > 0)


def _rest_of_step(first: tuple[Batch, HostInput], later: Passes) -> Passes:
    for batch, prepared in itertools.chain([first], later):
        # Padding has to be run only where other ranks wait for its gradients.
        if distributed.world_size() > 1 or not prepared.is_padding:
            yield batch, prepared
        if not batch.position.packs_into_step:
            return
