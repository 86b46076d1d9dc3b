"""A run's evaluations, and what follows from them: the best step, the verdict, the report."""

import dataclasses
import math
import statistics
import textwrap
from collections.abc import Callable
from typing import Any

from erniekit.errors import ConfigError
from erniekit.evaluation.evaluation import Assessment, Evaluation
from erniekit.files import json_lines
from erniekit.metrics.tables import aligned, compared
from erniekit.metrics.verdict import NOT_EVALUATED, NOT_EVALUATED_BEFORE, Verdict, verdict_of
from erniekit.models.model import Model
from erniekit.runs.best import Best
from erniekit.runs.report import report_of
from erniekit.runs.writing import Writer
from erniekit.training.events import Voice
from erniekit.training.journal import Journal
from erniekit.training.keeper import Keeper


@dataclasses.dataclass(kw_only=True)
class Judge:
    """Every rank calls its methods."""

    model: Model
    evaluation: Evaluation | None
    best: Best
    journal: Journal
    keeper: Keeper
    voice: Voice
    #: What to try if the model has not learned, as far as the settings tell.
    likely_causes: list[str]

    def __post_init__(self) -> None:
        #: By step, for the last and the best. After a resume, they are made again on need.
        self._assessments: dict[int, Assessment] = {}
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
        self._write("the report", lambda writer: writer.report(report_of(folder, step, verdict)))
        return verdict if self.keeper.writer else None

    def _verdict(self, step: int, before: dict[str, Any], after: Assessment) -> Verdict:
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

    def _assess(self, step: int, moment: str, wants_stop: Callable[[], bool]) -> Assessment:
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

    def _show_answers(self, when: str, assessment: Assessment) -> None:
        for first in assessment.answers[:1]:
            self.voice.note(f"Sample answer {when}: {_one_line(first['prediction'])}")
            self._write("the answers", lambda writer: writer.answers(when, assessment.answers))

    def _write(self, what: str, write: Callable[[Writer], None]) -> None:
        """None of this is worth a run."""
        try:
            if self.keeper.writer:
                write(self.keeper.writer)
        except OSError as error:
            self.voice.warn(f"Warning: {what} could not be written: {error.strerror or error}.")


def _one_line(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 180, max_lines=1, placeholder=" ...")
