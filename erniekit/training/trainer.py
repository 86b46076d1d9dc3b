"""The training loop: steps with gradient accumulation, evaluation, early stopping and saving."""

import contextlib
import dataclasses
import itertools
import math
import statistics
import textwrap
import time
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from tqdm import tqdm

from erniekit.config import FinetuningArguments
from erniekit.config.runtime import Runtime
from erniekit.config.validators import metric_name
from erniekit.data.batching.loader import BatchLoader, PlannedBatch, Step
from erniekit.data.batching.mixing import random_state
from erniekit.data.batching.step_counter import StepCounter
from erniekit.device_memory import peak_memory
from erniekit.distributed import ParallelDims
from erniekit.errors import ConfigError, ErnieKitError
from erniekit.evaluation.evaluator import EvalInterrupted, EvalResult, Evaluator
from erniekit.evaluation.verdict import (
    NOT_EVALUATED,
    NOT_EVALUATED_BEFORE,
    Verdict,
    aligned,
    compared,
    verdict_of,
)
from erniekit.losses.base import Loss
from erniekit.losses.moe_aux import AuxLoss, Passes
from erniekit.models.inputs import HostInput, ModelInput, RouterStats
from erniekit.models.model import Model
from erniekit.training.checkpoint_manager import CheckpointManager
from erniekit.training.events import EventEmitter, StopRequest
from erniekit.training.metrics_logger import MetricsLogger
from erniekit.training.parallel.data_parallel import DataParallel
from erniekit.training.report import build_report
from erniekit.training.run_dir_writer import RunDirWriter
from erniekit.utils.files import json_lines
from erniekit.utils.text import counted, did_you_mean, some_of

# WAS-MODULE-DOC Which evaluated step is the best so far, and how long ago that was.


_KEYS = ("metric_for_best_model", "load_best_model_at_end", "early_stopping_patience")


class BestMetricTracker:
    """Every run follows its loss. It keeps the best step's checkpoint only if a key asks for it."""

    def __init__(
        self, run: FinetuningArguments, figures: Mapping[str, bool], rows: list[str]
    ) -> None:
        """`figures` are those of an evaluation, each with whether lower is better.

        `rows` has a digest for each evaluation source.
        """
        self._rows = rows
        asking = [key for key in _KEYS if getattr(run, key)]
        self.is_kept, self.is_loaded = bool(asking), run.load_best_model_at_end
        self._patience = run.early_stopping_patience or math.inf
        self.metric = _figure(run.metric_for_best_model or "loss", figures)
        self._is_greater = run.greater_is_better
        if self._is_greater is None:
            self._is_greater = not figures[self.metric]
        if asking and not rows:
            raise ConfigError(
                f"{asking[0]} needs evaluations. Set eval_dataset_path or eval_split, and leave "
                "do_eval on."
            )
        strategy = run.evaluation_strategy
        if asking and not (strategy == "epoch" or (strategy == "steps" and run.eval_steps)):
            raise ConfigError(
                f"{asking[0]} needs evaluations during training, to choose from. Set eval_steps, "
                "or evaluation_strategy: epoch."
            )
        self.step: int | None = None
        self.value = math.nan
        #: Evaluations since the best.
        self.waited = 0

    @property
    def is_out_of_patience(self) -> bool:
        return self.waited >= self._patience

    def consider(self, step: int, result: Mapping[str, Any]) -> None:
        """Of equals, the earliest stays the best."""
        value = result.get(f"eval_{self.metric}", math.nan)
        if math.isfinite(value) and (self.step is None or self.is_better(value, self.value)):
            self.step, self.value, self.waited = step, value, 0
        else:
            self.waited += 1

    def is_better(self, value: float, other: float) -> bool:
        return value > other if self._is_greater else value < other

    def state(self) -> dict[str, Any] | None:
        own = {"step": self.step, "value": self.value, "waited": self.waited}
        return self._measure() | own | {"rows": self._rows} if self.step else None

    def restore(self, state: Mapping[str, Any]) -> bool:
        """Whether the state went by the same measure on the same rows, and so holds."""
        has_same_rows = state.get("rows", self._rows) == self._rows
        if is_same := has_same_rows and self._measure().items() <= state.items():
            self.step, self.value, self.waited = state["step"], state["value"], state["waited"]
        return is_same

    def _measure(self) -> dict[str, Any]:
        return {"metric": self.metric, "greater_is_better": self._is_greater}


def _figure(setting: str, figures: Collection[str]) -> str:
    bare = metric_name(setting)
    spellings = (bare, bare.removeprefix("eval_"), bare.lower().removeprefix("eval_"))
    if name := next((name for name in spellings if name in figures), None):
        return name
    raise ConfigError(
        f"metric_for_best_model: {setting!r} is not evaluated.{did_you_mean(bare, figures)} "
        f"Use {', '.join(figures)}, or add it to eval_metrics."
    )


# WAS-MODULE-DOC The optimizer's steps: forward and backward passes over a step's batches, and the
# update.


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
        sharding: DataParallel,
        *,
        stream: BatchLoader,
        loss: Loss,
        side_losses: Callable[[], AuxLoss],
        length: StepCounter,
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

    def _add_gradients(self, batch: PlannedBatch, prepared: HostInput, side: AuxLoss) -> Tensor:
        """Returns the loss's sums over the batch."""
        inputs = self._begin_pass(batch, prepared, side.watch(prepared))
        with self._sharding.passing(is_last=not batch.position.packs_into_step):
            with self._sharding.runtime.autocast():
                sums = self._loss.sums(self._sharding.wrapped(inputs), batch, inputs.targets)
            loss = self._loss.metrics(sums, batch.step.counts)["loss"]
            # The gradients get averaged over the ranks.
            side.settle(scale := ParallelDims.from_env().world_size * self._gate.loss_scale)
            (loss * scale).backward()
        return sums.detach()

    def _rehearse(self, batch: PlannedBatch, prepared: HostInput, watch: RouterStats) -> None:
        with paddle.no_grad(), self._sharding.runtime.autocast():
            self._model.hidden_states(self._begin_pass(batch, prepared, watch))

    def _begin_pass(
        self, batch: PlannedBatch, prepared: HostInput, watch: RouterStats | None
    ) -> ModelInput:
        # Dropout depends on the place in the data alone, so a resume needs no generator's state.
        key = (self._seed, *batch.position, ParallelDims.from_env().rank)
        paddle.seed(int(random_state(*key).randint(1 << 31)))
        if not self._model.training:
            self._sharding.wrapped.train()
        return self._model.upload(prepared)._replace(watch=watch)

    def _update(self, step: Step, own_sums: Tensor, side: AuxLoss, wants_stop: bool) -> StepResult:
        pooled = paddle.concat([own_sums, paddle.full([1], float(wants_stop))])
        if ParallelDims.from_env().world_size > 1:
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


def _rest_of_step(first: tuple[PlannedBatch, HostInput], later: Passes) -> Passes:
    for batch, prepared in itertools.chain([first], later):
        # Padding has to be run only where other ranks wait for its gradients.
        if ParallelDims.from_env().world_size > 1 or not prepared.is_padding:
            yield batch, prepared
        if not batch.position.packs_into_step:
            return


# WAS-MODULE-DOC A run's evaluations, and what follows from them: the best step, the verdict, the
# report.


@dataclasses.dataclass(kw_only=True)
class TrainingEvaluator:
    """Every rank calls its methods."""

    model: Model
    evaluation: Evaluator | None
    best: BestMetricTracker
    journal: MetricsLogger
    keeper: CheckpointManager
    voice: EventEmitter
    #: What to try if the model has not learned, as far as the settings tell.
    likely_causes: list[str]

    def __post_init__(self) -> None:
        #: By step, for the last and the best. After a resume, they are made again on need.
        self._assessments: dict[int, EvalResult] = {}
        #: Whether the weights have gone back to an earlier step's.
        self.has_gone_back = False

    def resume(self, state: dict[str, Any] | None) -> None:
        if not state:
            return
        if self.best.is_kept and not self.keeper.has_whole(state["step"]):
            cause = (
                f"the checkpoint of step {state['step']}, the best so far, is missing or damaged"
            )
        elif not self.best.restore(state):
            cause = "the metric has changed, or the evaluation rows have"
        else:
            return
        self.voice.warn(f"Warning: {cause}, so the best is chosen from the steps to come.")

    def before(self) -> None:
        if not self.evaluation:
            return
        assessment = self.evaluation.with_a_sample(self.model, self._assess(0, "before", bool))
        if self.best.is_kept and f"eval_{self.best.metric}" not in assessment.figures:
            raise ConfigError(
                f"metric_for_best_model: The evaluation rows give no {self.best.metric}. Choose "
                "another, or add rows of the label that they lack."
            )
        for first in assessment.answers[:1]:
            self.voice.note(f"Sample prompt: {_one_line(first['question'])}")
            self.voice.note(f"Expected answer: {_one_line(first['reference'])}")
        self._show_answers("before", assessment)

    def at(self, step: int, moment: str, wants_stop: Callable[[], bool]) -> None:
        if self.evaluation:
            assessment = self._assess(step, moment, wants_stop)
            self.best.consider(step, assessment.figures)
            kept = {n: own for n, own in self._assessments.items() if n == self.best.step}
            self._assessments = kept | {step: assessment}

    def conclude(self, last: int) -> Verdict | None:
        """Leaves the model with the result's weights. The rank that writes gets the verdict."""
        step, verdict = self._go_to_the_best(last), NOT_EVALUATED
        if self.evaluation:
            assessment = self._assessments.get(step) or self.evaluation.run(self.model)
            self._show_answers("after", self.evaluation.with_a_sample(self.model, assessment))
            if self.keeper.writer:
                before = self.keeper.folder.metrics.evaluation_at(0)
                self.voice.note(aligned(compared({"before": before, "after": assessment.figures})))
                self._say_which_is_best(step)
                verdict = self._verdict(step, before, assessment)
        folder = self.keeper.folder
        self._write("the report", lambda writer: writer.report(build_report(folder, step, verdict)))
        return verdict if self.keeper.writer else None

    def _verdict(self, step: int, before: dict[str, Any], after: EvalResult) -> Verdict:
        assert self.evaluation
        if not before:
            return NOT_EVALUATED_BEFORE
        folder = self.keeper.folder
        answers = json_lines(folder.answers["before"])
        evidence = self.evaluation.evidence(before, answers, after, self.best.metric)
        losses = [e["loss"] for e in folder.metrics.entries() if "loss" in e and e["step"] <= step]
        last_losses = losses[-math.ceil(len(losses) / 10) :] or [math.nan]
        return verdict_of(
            dataclasses.replace(
                evidence,
                training_loss=statistics.fmean(last_losses),
                likely_causes=self.likely_causes,
            )
        )

    def _assess(self, step: int, moment: str, wants_stop: Callable[[], bool]) -> EvalResult:
        assert self.evaluation
        assessment = self.evaluation.run(self.model, wants_stop)
        self.journal.log_evaluation(step, moment, assessment.figures)
        for warning in assessment.warnings:
            self.voice.warn(warning)
        return assessment

    def _go_to_the_best(self, last: int) -> int:
        best = self.best.step
        if not (self.best.is_loaded and best):
            return last
        if best != last:
            if not self.keeper.has_whole(best):
                self.voice.warn(
                    f"Warning: the checkpoint of step {best}, the best, is missing or damaged. "
                    f"The result has the weights of step {last}."
                )
                return last
            self.has_gone_back = True
            self.keeper.load(best)
        self.journal.log_best(last, best)
        return best

    def _say_which_is_best(self, step: int) -> None:
        best = self.best
        if best.step and (best.is_kept or best.step != step):
            checkpoint = self.keeper.folder.checkpoints.folder(best.step)
            where = "The result has those weights."
            if best.step != step:
                where = f"Its checkpoint is {checkpoint}. " * checkpoint.exists()
                where += "With load_best_model_at_end=true, a run's result is its best step."
            self.voice.note(
                f"The best {best.metric} was {best.value:.4f}, at step {best.step}. {where}"
            )

    def _show_answers(self, when: str, assessment: EvalResult) -> None:
        for first in assessment.answers[:1]:
            self.voice.note(f"Sample answer {when}: {_one_line(first['prediction'])}")
            self._write("the answers", lambda writer: writer.answers(when, assessment.answers))

    def _write(self, what: str, write: Callable[[RunDirWriter], None]) -> None:
        """None of this is worth a run."""
        try:
            if self.keeper.writer:
                write(self.keeper.writer)
        except OSError as error:
            self.voice.warn(f"Warning: {what} could not be written: {error.strerror or error}.")


def _one_line(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 180, max_lines=1, placeholder=" ...")


# WAS-MODULE-DOC The course of a run that is ready: references, evaluations, steps, checkpoints,
# the result.


class Interval(NamedTuple):
    #: `steps`, `epoch` or `no`.
    strategy: str
    interval: int | None

    def is_due(self, result: StepResult) -> bool:
        if self.strategy == "steps" and self.interval:
            return result.number % self.interval == 0
        return self.strategy == "epoch" and result.step.ends_epoch


@dataclass(kw_only=True)
class Trainer:
    """`model` has the initial weights, and `stream` stands where `resumed` left it."""

    model: Model
    stream: BatchLoader
    loss: Loss
    runtime: Runtime
    stepper: Stepper
    length: StepCounter
    #: The checkpoint's state, or empty.
    resumed: dict[str, Any]
    judge: TrainingEvaluator
    journal: MetricsLogger
    keeper: CheckpointManager
    logging: Interval
    evaluating: Interval
    saving: Interval
    voice: EventEmitter
    stop: StopRequest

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
        with self.stop.on_signals(announces=ParallelDims.from_env().local_rank == 0):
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
            count = max(0, self.length.total - done) * self.stream.batch_layout.accumulation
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
        stops = (
            result.stop_is_wanted
            if ParallelDims.from_env().world_size > 1
            else self.stop.is_requested
        )
        stops |= self._owes_evaluation
        if stops or self.saving.is_due(result) or (best.is_kept and best.step == number):
            self._save_checkpoint()
        self._step_began = time.perf_counter()
        return stops or is_last or best.is_out_of_patience

    def _log(self, result: StepResult) -> None:
        state = {"learning_rate": result.learning_rate, "epoch": result.step.epoch}
        if math.isfinite(result.gradient_norm):  # Under fp16, an overflow skips the update.
            state["grad_norm"] = result.gradient_norm
        state["peak_memory_gib"] = peak_memory(self.runtime.device) / (1 << 30)
        self.journal.log_step(result.number, state)

    def _evaluate(self, step: int, moment: str) -> None:
        try:
            self.judge.at(step, moment, lambda: self.stop.is_requested)
        except EvalInterrupted:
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
