"""The course of a run that is ready: references, evaluations, steps, checkpoints, the result."""

import contextlib
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from tqdm import tqdm

from erniekit import distributed
from erniekit.data.batches.length import Length
from erniekit.data.batches.stream import Stream
from erniekit.errors import ErnieKitError
from erniekit.evaluation.answering import Abandoned
from erniekit.losses.loss import Loss
from erniekit.memory.sizes import peak
from erniekit.messages import counted, some_of
from erniekit.metrics.verdict import Verdict
from erniekit.models.model import Model
from erniekit.runtime import Runtime
from erniekit.training.events import Voice
from erniekit.training.journal import Journal
from erniekit.training.judge import Judge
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
    judge: Judge
    journal: Journal
    keeper: Keeper
    logging: Cadence
    evaluating: Cadence
    saving: Cadence
    voice: Voice
    stop: Stop

    def complete(self) -> Verdict | None:
        """The rank that writes gets the verdict."""
        done = self.resumed.get("step", 0)
        if self.loss.needs_reference:
            self._add_references(done)
        if self.resumed:
            self.judge.resume(self.resumed.get("best"))
        else:
            self.judge.before()
        #: Whether a stop has cut the last step's evaluation short.
        self._owes_evaluation = False
        # Until now, a signal had nothing to destroy. From here to the result, it has.
        with self.stop.on_signals(announces=distributed.local_rank() == 0):
            self._take_steps()
            step, best = self.stepper.steps_done, self.judge.best
            if is_complete := step >= self.length.total:
                self.keeper.check_finite(step)
                self._save_last_step()
                self._evaluate(step, "after")
            elif best.is_out_of_patience:
                self.voice.note(
                    f"Stopping early, at step {step} of {self.length.total}: {best.metric} has not "
                    f"improved in {counted(best.waited, 'evaluation')}."
                )
            if self._owes_evaluation or not (is_complete or best.is_out_of_patience):
                self._save_checkpoint()
                raise self.stop.error(
                    f"Stopped at step {step} of {self.length.total}, and saved "
                    f"{self.keeper.checkpoint}. Run the same command again to resume."
                )
            verdict = self.judge.conclude(step)
            self._save_result()
        return verdict

    def _add_references(self, done: int) -> None:
        if self.resumed:
            self.loss.references.load(self.keeper.checkpoint)
        count = None  # A step that is sized in samples has as many batches as they need.
        if not self.stream.plan.samples_per_step:
            count = max(0, self.length.total - done) * self.stream.geometry.accumulation
        title = "Scoring with the initial weights"
        bar = tqdm(self.length.batches(), title, count, leave=False, disable=None)
        with self.runtime.autocast(), bar:
            self.loss.add_references(self.model, bar, self.stream.dataset)
        if self.judge.evaluation:
            self.judge.evaluation.add_references(self.model)

    def _take_steps(self) -> None:
        if self.resumed:
            self.keeper.load(done := self.resumed["step"])
            self.stepper.restore_counters(self.resumed)
            if self.resumed.get("owes_evaluation") and done < self.length.total:
                self._evaluate(done, f"at step {done}")
        if self._owes_evaluation or self.judge.best.is_out_of_patience:
            return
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
        evaluates = not is_last and self.evaluating.is_due(result)
        if is_logged := is_last or self.logging.is_due(result):
            self._log(result)
        if evaluates:
            self._evaluate(number, f"at step {number}")
        best = self.judge.best
        if best.is_out_of_patience and not is_logged:
            self._log(result)
        # Several ranks can only go by what they have agreed on.
        stops = result.stop_is_wanted if distributed.world_size() > 1 else self.stop.is_requested
        stops |= self._owes_evaluation
        if stops or self.saving.is_due(result) or (best.is_kept and best.step == number):
            self._save_checkpoint()
        self._step_began = time.perf_counter()
        return stops or is_last or best.is_out_of_patience

    def _log(self, result: StepResult) -> None:
        state = {"learning_rate": result.learning_rate, "epoch": result.step.epoch}
        if math.isfinite(result.gradient_norm):  # Under fp16, an overflow skips the update.
            state["grad_norm"] = result.gradient_norm
        state["peak_memory_gib"] = peak(self.runtime.device) / (1 << 30)
        self.journal.log_step(result.number, state)

    def _evaluate(self, step: int, moment: str) -> None:
        try:
            self.judge.at(step, moment, lambda: self.stop.is_requested)
        except Abandoned:
            self._owes_evaluation = True

    def _save_checkpoint(self) -> None:
        if (step := self.stepper.steps_done) == self.keeper.saved_step:
            return
        self.keeper.check_finite(step)
        best = self.judge.best
        self.keeper.save_checkpoint(self._state(), best.step if best.is_kept else None)
        self.journal.tell("checkpoint", step, f"Saved {self.keeper.checkpoint}.")

    def _state(self) -> dict[str, Any]:
        # If the run is made longer, its last evaluation is made again, to count towards the best.
        is_owed = self._owes_evaluation or self.stepper.steps_done >= self.length.total
        state: dict[str, Any] = {"reader": self.stream.state(), "tallies": self.journal.state()}
        state |= {"best": self.judge.best.state(), "owes_evaluation": is_owed}
        return self.stepper.counters() | state

    def _save_last_step(self) -> None:
        """It lets the run be made longer, which is not worth its result."""
        is_wanted = self.saving.strategy != "no" and self.keeper.saved_step < self.length.total
        if is_wanted and (cause := self.keeper.save_last_step(self._state())):
            self.voice.warn(f"Warning: the last step's state is not kept: {cause}.")

    def _save_result(self) -> None:
        if cause := self.keeper.save_result():
            if not self.judge.has_gone_back:
                # An adapter's checkpoint is often smaller than its folder with the tokenizer.
                with contextlib.suppress(ErnieKitError):
                    self._save_checkpoint()
            raise self.keeper.cannot_save(self.keeper.result, cause)
