"""Choose the metrics for a data set, and average them over its rows."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from erniekit import registry
from erniekit.config import FinetuningArguments
from erniekit.config.validators import NO_METRICS, metric_name
from erniekit.data.formats.values import structure_of
from erniekit.data.tokenization.replies import Reply
from erniekit.errors import ConfigError, DataError
from erniekit.evaluation.metrics import LONGEST_CLASS, CustomMetric, Metric, Pair
from erniekit.utils.text import counted

# WAS-MODULE-DOC The metrics that suit some references, for a config that names none.


#: A few odd references do not change what kind of task it is.
_MOST = 0.8
_MOST_CLASSES = 1000
#: Only what the metric `number` reads whole: not `3,5`, and not a code such as `00501`.
_NUMBER = r"[-−]?[$€£¥]?(0|[1-9]\d{0,2}(,\d{3})+|[1-9]\d*)(\.\d+)?%?"
#: A number alone, or a worked solution that marks its result as GSM8K or MATH does.
_RESULT = re.compile(
    rf"(\A|####\s*|\\boxed\{{|answer is:?\s*|answer:\s*){_NUMBER}[}}$.\s]*\Z", re.IGNORECASE
)


def metrics_for(references: Sequence[Reply], *, has_images: bool) -> list[str]:
    """The first decides the verdict."""
    texts = [reference.text.strip() for reference in references]

    def mostly(is_so: Callable[[str], object]) -> bool:
        return sum(map(bool, map(is_so, texts))) >= _MOST * len(texts)

    if any(reference.tool_calls for reference in references):
        return ["tool_calls"]
    if mostly(_is_json):
        return ["json_fields", "exact_match"]
    if classes_of(references):
        return ["exact_match"]
    if mostly(_RESULT.search):
        return ["number"]
    if mostly(_is_a_value):
        return ["exact_match", "edit_distance"]
    return ["edit_distance", "rouge_l"] if has_images else ["rouge_l"]


def classes_of(references: Sequence[Reply]) -> set[str]:
    """The different answers, if they are short and each comes twice on average. Else none."""
    classes = {reference.text.strip() for reference in references}
    are_few = len(classes) <= min(_MOST_CLASSES, len(references) / 2)
    return classes if are_few and all(len(text) <= LONGEST_CLASS for text in classes) else set()


def _is_json(text: str) -> bool:
    fenced = re.fullmatch(r"```\w*(.*)```", text, re.DOTALL)
    return isinstance(structure_of(fenced[1] if fenced else text), dict | list)


def _is_a_value(text: str) -> bool:
    """A name, a date or a code, as against a sentence that could be worded otherwise."""
    return (
        len(text.split()) <= 3 and len(text.encode()) <= 30 and not text.endswith((*".!?。！？",))
    )


# WAS-MODULE-DOC The metrics that a config names, over many rows.


class Answered(NamedTuple):
    #: The row's `file:line`.
    place: str
    pair: Pair
    #: False for a call that comes before the row's last answer.
    is_last: bool = True


class Scores(NamedTuple):
    #: For each row, by metric. A metric that does not judge the row is missing.
    rows: list[dict[str, float]]
    #: `eval_NAME` for each metric, and `tables` if any has one.
    figures: dict[str, Any]
    warnings: list[str]


class Scoring:
    def __init__(self, settings: Iterable[str]) -> None:
        self.metrics: dict[str, Metric] = {
            metric_name(one): registry.load(registry.METRICS[one])()
            if one in registry.METRICS
            else CustomMetric(one)
            for one in settings
            if one != NO_METRICS
        }
        self.reads_calls = any(metric.reads_calls for metric in self.metrics.values())

    @classmethod
    def of_run(cls, run: FinetuningArguments) -> "Scoring":
        """`greater_is_better` is how a run says that a function of the user's counts errors."""
        scoring, chosen = cls(run.eval_metrics), metric_name(run.metric_for_best_model or "")
        for name, metric in scoring.metrics.items():
            if isinstance(metric, CustomMetric) and chosen in (name, f"eval_{name}"):
                metric.lower_is_better = run.greater_is_better is False
        return scoring

    def check(self, references: Sequence[Reply]) -> None:
        """Before any answer is generated, each metric must be able to score a perfect one."""
        for name, metric in self.metrics.items():
            problem = f"It scores only references that have {metric.needs}, and there is none"
            for reference in references:
                try:
                    if metric.score(reference, reference) is not None:
                        break
                except DataError as error:
                    problem = f"{error}. It gets (prediction, reference) as text"
            else:
                raise ConfigError(f"eval_metrics: {name}: {problem}. Fix that, or remove it.")

    def can_score(self, references: Sequence[Reply]) -> bool:
        return all(
            any(metric.score(reference, reference) is not None for reference in references)
            for metric in self.metrics.values()
        )

    def of(self, answers: Sequence[Answered]) -> Scores:
        scores = Scores([{} for _ in answers], {}, [])
        for name, metric in self.metrics.items():
            faults, judged = [], []
            for (place, pair, is_last), row in zip(answers, scores.rows):
                try:
                    score = metric.score(*pair) if is_last or metric.reads_calls else None
                except DataError as error:  # A bad answer must not cost the run.
                    score = float(metric.lower_is_better)
                    faults.append(f"{place}: {error}")
                if score is not None:
                    row[name] = score
                    judged.append(pair)
            if faults:
                scores.warnings.append(
                    f"Warning: {name} failed on {counted(len(faults), 'row')}, for which it counts "
                    f"{metric.lower_is_better:d}. The first, {faults[0]}."
                )
            if table := metric.table(judged):
                scores.figures.setdefault("tables", {})[name] = table
        return scores._replace(figures=self.means(scores.rows) | scores.figures)

    def means(self, rows: Sequence[dict[str, float]]) -> dict[str, float]:
        judged = {name: [row[name] for row in rows if name in row] for name in self.metrics}
        return {f"eval_{name}": statistics.fmean(own) for name, own in judged.items() if own}

    def quality(self, row: dict[str, float]) -> float:
        """A row's scores as one, where 1 is perfect."""
        own = [1 - s if self.metrics[name].lower_is_better else s for name, s in row.items()]
        return statistics.fmean(own) if own else 1.0
