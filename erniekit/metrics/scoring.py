"""The metrics that a config names, over many rows."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from erniekit import registry
from erniekit.config import FinetuningArguments
from erniekit.config.values import NO_METRICS, metric_name
from erniekit.data.text.replies import Reply
from erniekit.errors import ConfigError, DataError
from erniekit.messages import counted
from erniekit.metrics.metric import Metric, Pair
from erniekit.metrics.own import OwnMetric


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
            else OwnMetric(one)
            for one in settings
            if one != NO_METRICS
        }
        self.reads_calls = any(metric.reads_calls for metric in self.metrics.values())

    @classmethod
    def of_run(cls, run: FinetuningArguments) -> "Scoring":
        """`greater_is_better` is how a run says that a function of the user's counts errors."""
        scoring, chosen = cls(run.eval_metrics), metric_name(run.metric_for_best_model or "")
        for name, metric in scoring.metrics.items():
            if isinstance(metric, OwnMetric) and chosen in (name, f"eval_{name}"):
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
                raise ConfigError(f"eval_metrics: {name}: {problem}. Mend that, or remove it.")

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
