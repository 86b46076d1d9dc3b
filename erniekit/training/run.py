"""The course of a run that is ready: references, evaluations, steps, checkpoints, the result."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from erniekit import distributed
from erniekit.data.batches.length import Length
from erniekit.data.batches.stream import Stream
from erniekit.errors import ErnieKitError
from erniekit.evaluation.by_source import Evaluation
from erniekit.evaluation.showcase import Showcase
from erniekit.losses.loss import Loss
from erniekit.messages import some_of
from erniekit.models.model import Model
from erniekit.runtime import Runtime
from erniekit.training import tensor_state
from erniekit.training.events import Voice
from erniekit.training.journal import Journal
from erniekit.training.keeper import Keeper
from erniekit.training.stepper import LossNotFinite, Stepper, StepResult
from erniekit.training.stopping import Stop


class Cadence(NamedTuple):
    #: `steps`, `epoch` or `no`.
    strategy: str
    interval: int | None

    def is_due(self, result: StepResult) -> bool:
        if self.strategy == "steps" and self.interval:
            return result.number % self.interval == 0
        return self.strategy == "epoch" and result.step.ends_epoch


@dataclass(kw_only=True)
class Run:
    """`model` has the initial weights, and `stream` stands where `resumed` left it."""

    model: Model
    stream: Stream
    loss: Loss
    runtime: Runtime
    stepper: Stepper
    length: Length
    #: The checkpoint's state, or empty.
    resumed: dict[str, Any]
    evaluation: Evaluation | None
    showcase: Showcase | None
    journal: Journal
    keeper: Keeper
    logging: Cadence
    evaluating: Cadence
    saving: Cadence
    voice: Voice
    stop: Stop

    def complete(self) -> None:
        done = self.resumed.get("step", 0)
        if self.loss.needs_reference:
            self._add_references(done)
        if self.showcase:
            self.voice.note(f"Sample prompt: {self.showcase.question()}")
        if not self.resumed:
            self._report(0, "before")
        # Until now, a signal had nothing to destroy. From here to the result, it has.
        with self.stop.on_signals(announces=distributed.local_rank() == 0):
            self._take_steps()
            step = self.stepper.steps_done
            if step < self.length.total:
                raise self.stop.error(
                    f"Stopped at step {step} of {self.length.total}, and saved "
                    f"{self.keeper.checkpoint}. Run the same command again to resume."
                )
            self.keeper.check_finite(step)
            self._report(step, "after")
            self._save_result(step)

    def _add_references(self, done: int) -> None:
        if self.resumed:
            self.loss.references.load(self.keeper.checkpoint)
        count = max(0, self.length.total - done) * self.stream.geometry.accumulation
        title = "Scoring with the initial weights"
        bar = tqdm(self.length.batches(), title, count, leave=False, disable=None)
        keys = [source.samples["digest"] for source in self.stream.dataset.sources]
        with self.runtime.autocast(), bar:
            self.loss.references.add(self.model, bar, every=np.concatenate(keys))
        if self.evaluation:
            self.evaluation.add_references(self.model)

    def _take_steps(self) -> None:
        if self.resumed:
            tensor_state.load_tensors(self.keeper.checkpoint, self.keeper.sharding)
            self.stepper.restore_counters(self.resumed)
        self.journal.tell("start", self.stepper.steps_done, "The steps begin.")
        self._step_began = time.perf_counter()
        try:
            with contextlib.closing(self.stepper.steps(lambda: self.stop.is_requested)) as steps:
                for result in steps:
                    if self._after_step(result):
                        break
        except LossNotFinite as failure:
            (step, loss), done = failure.args, self.stepper.steps_done
            raise ErnieKitError(
                f"The loss of step {done + 1} is {loss}, so the run stops before the update. "
                f"The step's rows: {some_of(self.stream.places(step), 40)}. See them with "
                f"`erniekit preview CONFIG --step {done + 1}`. If they are sound, "
                + (
                    f"the weights have diverged: {self.keeper.remedy_for_divergence(done)}"
                    if done
                    else "the model is at fault, or compute_type is too coarse for it."
                )
            ) from None

    def _after_step(self, result: StepResult) -> bool:
        """Whether the run stops here."""
        number, is_last = result.number, result.number == self.length.total
        seconds = time.perf_counter() - self._step_began
        self.journal.add_step(number, result.metrics, result.step.counts, seconds)
        if is_last or self.logging.is_due(result):
            self.journal.log_step(number, result.step.epoch, result.learning_rate)
        if not is_last and self.evaluating.is_due(result):
            self._evaluate(number, f"at step {number}")
        # Several ranks can only go by what they have agreed on.
        stops = result.stop_is_wanted if distributed.world_size() > 1 else self.stop.is_requested
        if stops or self.saving.is_due(result):
            self._save_checkpoint()
        self._step_began = time.perf_counter()
        return stops or is_last

    def _evaluate(self, step: int, moment: str) -> None:
        if self.evaluation:
            self.journal.log_evaluation(step, moment, self.evaluation.run(self.model))

    def _report(self, step: int, moment: str) -> None:
        self._evaluate(step, moment)
        if self.showcase:
            self.voice.note(f"Sample answer {moment}: {self.showcase.answer(self.model)}")

    def _save_checkpoint(self) -> None:
        self.keeper.check_finite(self.stepper.steps_done)
        state = {"reader": self.stream.state(), "tallies": self.journal.state()}
        self.keeper.save_checkpoint(self.stepper.counters() | state)
        self.journal.tell("checkpoint", self.keeper.saved_step, f"Saved {self.keeper.checkpoint}.")

    def _save_result(self, step: int) -> None:
        if cause := self.keeper.save_result():
            if self.keeper.saved_step != step:
                # An adapter's checkpoint is often smaller than its folder with the tokenizer.
                with contextlib.suppress(ErnieKitError):
                    self._save_checkpoint()
            raise self.keeper.cannot_save(self.keeper.result, cause)
