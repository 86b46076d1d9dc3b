"""Whether a run made the model better, as tables and in plain words, and what to try if not."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from wcwidth import wcswidth

from erniekit.evaluation.classification import classifier_tables
from erniekit.utils.text import counted, excerpt, printable

#: With fewer rows, no change counts as more than chance.
MIN_ROWS = 5
#: A loss that changes by less than this share has stayed as it was.
MIN_CHANGE = 0.01
#: Below this score, a model that got better still comes with advice.
_GOOD_ACCURACY = 0.8
_OPENINGS = {
    "better": "The model got better.",
    "unclear": "It is not clear whether the model got better.",
    "unchanged": "The model did not get better.",
    "not_learned": "The model did not learn the task.",
    "worse": "The model got worse.",
}


class Verdict(NamedTuple):
    """What a run tells its user at the end: the outcome, its reasons, and what to try."""

    #: `better`, `unclear`, `unchanged`, `not_learned` or `worse`.
    outcome: str
    headline: str
    details: Sequence[str] = ()
    advice: Sequence[str] = ()

    @classmethod
    def from_text(cls, text: str) -> "Verdict":
        """Read a verdict back from its `str`, which is how events.jsonl has it."""
        rest, _, advice = text.removeprefix("Verdict: ").partition("\nWhat to try: ")
        headline, *details = rest.split("\n")
        outcomes = (name for name, opening in _OPENINGS.items() if headline.startswith(opening))
        return cls(next(outcomes, "unclear"), headline, details, [advice] if advice else [])

    @property
    def is_a_failure(self) -> bool:
        return self.outcome not in ("better", "unclear")

    def __str__(self) -> str:
        advice = [f"What to try: {' '.join(self.advice)}"] if self.advice else []
        return "\n".join([f"Verdict: {self.headline}", *self.details, *advice])


NOT_EVALUATED = Verdict(
    "unclear",
    "Nothing was evaluated, so it is not known whether the model got better.",
    advice=["Set eval_split=0.1 or eval_dataset_path, and leave do_eval on."],
)
NOT_EVALUATED_BEFORE = Verdict(
    "unclear",
    "The run began without an evaluation, so it is not known whether the model got better.",
    advice=["Run `erniekit compare` with the base model and this run's folder."],
)


class Baseline(NamedTuple):
    """The scores of always giving the commonest answer."""

    answer: str
    scores: Sequence[float]
    #: Whether every held-out row has it, so that no model can do better.
    is_the_only_answer: bool = False


@dataclass(frozen=True, kw_only=True)
class RowScores:
    """One metric's score for each row, before and after training."""

    metric: str
    lower_is_better: bool
    before: Sequence[float]
    after: Sequence[float]
    baseline: Baseline | None = None

    def gains_over(self, scores: Sequence[float]) -> list[float]:
        """Return how much better than these scores each row is after training."""
        sign = -1 if self.lower_is_better else 1
        return [sign * (new - old) for old, new in zip(scores, self.after)]

    @property
    def is_accuracy(self) -> bool:
        return self.metric in ("exact_match", "accuracy", "number", "tool_calls")

    def format(self, scores: Sequence[float]) -> str:
        """Format scores as a count and a share for an accuracy, and else as their mean."""
        mean = statistics.fmean(scores)
        return f"{sum(scores):,.0f} ({mean:.0%})" if self.is_accuracy else f"{mean:.3f}"


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that a verdict is based on."""

    #: The metrics of the evaluations before and after training.
    before: Mapping[str, Any]
    after: Mapping[str, Any]
    #: The held-out rows that the loss is over.
    rows: int
    #: None where only the loss can be compared.
    scored: RowScores | None = None
    predictions: Sequence[str] = ()
    #: Empty unless the answers are classes.
    classes: Set[str] = frozenset()
    #: Held-out rows whose prompts were trained too.
    seen_rows: int = 0
    #: Whether some reference is longer than `max_new_tokens`.
    cuts_references: bool = False
    #: The mean over the last steps.
    training_loss: float = math.nan
    #: The run's settings that are far from the defaults, as sentences that say what to set.
    likely_causes: Sequence[str] = ()

    @property
    def loss_change(self) -> float:
        """The change of the held-out loss, as a share of the loss before. 0 if there is none."""
        before = self.before.get("eval_loss", 0)
        return (self.after.get("eval_loss", 0) - before) / (abs(before) or 1)


def build_verdict(evidence: Evidence) -> Verdict:
    """Decide the outcome by the rows' scores, or without those by the loss, and explain it."""
    scored = evidence.scored
    if not (scored or "eval_loss" in evidence.before):
        return NOT_EVALUATED_BEFORE
    outcome, sentences = _by_scores(scored) if scored else _by_loss(evidence)
    is_weak = scored and evidence.classes and statistics.fmean(scored.after) < _GOOD_ACCURACY
    return Verdict(
        outcome,
        f"{_OPENINGS[outcome]} {sentences[0]}",
        [*sentences[1:], *_details(evidence)],
        list(_advice(evidence, outcome)) if outcome != "better" or is_weak else [],
    )


def _by_scores(scored: RowScores) -> tuple[str, list[str]]:
    """Return the outcome by a task metric, and the sentences that explain it."""
    rows = counted(len(scored.after), "held-out row")
    before, after = scored.format(scored.before), scored.format(scored.after)
    if scored.is_accuracy:
        right, share = sum(scored.after), statistics.fmean(scored.after)
        sentences = [
            f"It gets {right:,.0f} of {rows} right ({share:.0%}), and got {before} before."
        ]
    else:
        direction = ", where lower is better" if scored.lower_is_better else ""
        sentences = [f"On {rows}, {scored.metric} went from {before} to {after}{direction}."]
    gains = scored.gains_over(scored.before)
    if sum(gains) > 0:
        outcome = "better" if _is_beyond_chance(gains) else "unclear"
    else:
        outcome = "worse" if _is_beyond_chance(gains) else "unchanged"
    baseline = scored.baseline
    if baseline and baseline.is_the_only_answer:
        sentences.append(
            f"They all have the answer {excerpt(baseline.answer)}, so they cannot show whether "
            "the model tells rows apart."
        )
        outcome = "unclear" if outcome == "better" else outcome
    elif baseline:
        leads = scored.gains_over(baseline.scores)
        always = (
            f"always giving the commonest answer, {excerpt(baseline.answer)}, which gets "
            f"{scored.format(baseline.scores)}."
        )
        if sum(leads) <= 0:
            sentences.append(f"That is no better than {always}")
            outcome = "worse" if outcome == "worse" else "not_learned"
        elif outcome == "better" and not _is_beyond_chance(leads):
            sentences.append(f"That is not clearly better than {always}")
            outcome = "unclear"
    return outcome, sentences


def _is_beyond_chance(differences: Sequence[float]) -> bool:
    """Whether the mean of the rows' differences is over two standard errors from 0."""
    if len(differences) < MIN_ROWS:
        return False
    error = statistics.stdev(differences) / math.sqrt(len(differences))
    return abs(statistics.fmean(differences)) > 2 * error


def _by_loss(evidence: Evidence) -> tuple[str, list[str]]:
    """Return the outcome by the held-out loss, and the sentences that explain it."""
    before, after = evidence.before["eval_loss"], evidence.after["eval_loss"]
    rows = counted(evidence.rows, "held-out row")
    sentences = [f"On {rows}, the loss went from {before:.3f} to {after:.3f}."]
    if abs(evidence.loss_change) < MIN_CHANGE:
        outcome = "unchanged"
    elif evidence.loss_change < 0:
        outcome = "better" if evidence.rows >= MIN_ROWS else "unclear"
    else:
        outcome = "worse" if evidence.rows >= MIN_ROWS else "unchanged"
    if (accuracy := evidence.after.get("eval_reward_accuracy")) is not None:
        sentences.append(f"The chosen answer has the higher reward in {accuracy:.0%} of them.")
        if outcome == "better" and accuracy <= 0.5:
            outcome = "unclear"
    return outcome, sentences


def _details(evidence: Evidence) -> Iterator[str]:
    answers = [prediction.strip() for prediction in evidence.predictions]
    unknown = [answer for answer in answers if answer not in evidence.classes]
    if evidence.classes and unknown:
        yield (
            f"{len(unknown):,} of its {counted(len(answers), 'answer')} "
            f"{'are' if unknown[1:] else 'is'} no class at all, such as {excerpt(unknown[0])}."
        )
    if evidence.scored and evidence.loss_change > MIN_CHANGE:
        before, after = evidence.before["eval_loss"], evidence.after["eval_loss"]
        yield f"The held-out loss rose from {before:.3f} to {after:.3f}."
    if evidence.seen_rows:
        yield (
            f"The prompts of {counted(evidence.seen_rows, 'held-out row')} are in the training "
            "data too, so new rows may score lower. `erniekit check` lists them."
        )


def _advice(evidence: Evidence, outcome: str) -> Iterator[str]:
    scored = evidence.scored
    if scored and scored.baseline and scored.baseline.is_the_only_answer:
        yield "Hold out rows with other answers too."
    elif outcome == "unclear" or evidence.rows < MIN_ROWS:
        yield "More held-out rows would tell a change from chance."
    if scored and scored.is_accuracy and min(scored.after) == 1:  # A tie scores 0.5.
        if min(scored.before) == 1:
            yield "The model got these rows right already. Hold out harder ones."
    else:
        yield from _training_advice(evidence, outcome)


def _training_advice(evidence: Evidence, outcome: str) -> Iterator[str]:
    answers = {prediction.strip() for prediction in evidence.predictions}
    if evidence.cuts_references:
        yield "Raise max_new_tokens: some expected answers are longer than it allows."
    if evidence.likely_causes:
        yield from evidence.likely_causes
    elif outcome == "not_learned" and len(answers) == 1 and answers <= evidence.classes:
        yield (
            "The model gives one class for every row. Add rows of the rarer classes, or repeat "
            "those that you have."
        )
    elif evidence.training_loss < evidence.after.get("eval_loss", -math.inf) / 2:
        yield (
            "The model fits the training rows far better than the held-out ones. Add more varied "
            "rows, check that both files follow the same rules, or use a larger model."
        )
    elif outcome == "worse" or evidence.loss_change > MIN_CHANGE:
        yield "Lower learning_rate or num_train_epochs, and see the rows with `erniekit preview`."
    else:
        yield "Raise num_train_epochs, add rows, or use a larger model."


def get_metrics(result: Mapping[str, Any]) -> dict[str, float]:
    """Return a result's metrics, by their names without `eval_`."""
    return {k.removeprefix("eval_"): v for k, v in result.items() if k.startswith("eval_")}


def comparison_table(columns: Mapping[str, Mapping[str, Any]]) -> list[list[Any]]:
    """Put results side by side: a row for each metric of the last, and each line of its table."""
    *_, last = results = list(columns.values())
    rows: list[list[Any]] = [["", *columns]]
    for name in get_metrics(last):
        rows.append([name, *(get_metrics(result).get(name) for result in results)])
        tables = [result.get("tables", {}).get(name, {}) for result in results]
        for label in tables[-1]:
            rows.append([f"  {label}", *(t.get(label, {}).get("accuracy") for t in tables)])
    return rows


def metric_tables(result: Mapping[str, Any]) -> Iterator[list[list[Any]]]:
    """Yield each metric's table and those of a classifier, each with a header row."""
    for name, table in result.get("tables", {}).items():
        rows = [[f"  {label}", *stats.values()] for label, stats in table.items()]
        yield [[name, *next(iter(table.values()))], *rows]
    yield from classifier_tables(result)


def format_cell(value: Any) -> str:
    """Format a table's cell on one line."""
    if isinstance(value, float):
        return f"{value:.4f}"
    return "-" if value is None else printable(str(value)).replace("\n", "\\n").replace("\t", " ")


def format_table(rows: Sequence[Sequence[Any]]) -> str:
    """Format a table for a terminal, with its first column to the left and the others right."""
    texts = [list(map(format_cell, row)) for row in rows]
    first, *widths = (max(map(wcswidth, column)) for column in zip(*texts))
    return "\n".join(
        label
        + " " * (first - wcswidth(label))
        + "".join(" " * (w + 2 - wcswidth(c)) + c for c, w in zip(cells, widths))
        for label, *cells in texts
    )
