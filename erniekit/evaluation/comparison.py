"""Compare models' results on the same rows: paired bootstrap intervals, and the rows that changed.

Every model is compared with the first. Needs no Paddle.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from erniekit.evaluation.metrics import AllRowsMetric
from erniekit.evaluation.scoring import AnsweredRow, Scores, Scoring
from erniekit.evaluation.verdict import MIN_CHANGE, MIN_ROWS

RESAMPLES = 2000

#: A metric of one model, on the rows with the given numbers.
Statistic = Callable[[Any], float]


@dataclass(frozen=True, kw_only=True)
class ModelResults:
    """What one model did on the common rows. All models' lists are in the same order."""

    #: For each row, the summed logprobs of its reference's tokens, and how many those are.
    logprobs: NDArray[Any]
    tokens: NDArray[Any]
    #: For each row, those of a preference pair's rejected answer. None for other data.
    rejected_logprobs: NDArray[Any] | None
    #: The rows that it answered, which may be fewer.
    answers: Sequence[AnsweredRow]
    scores: Scores


@dataclass(frozen=True, kw_only=True)
class MetricValue:
    """One model's metric, and how it differs from the first model's. The fields are JSON keys."""

    value: float
    difference: float | None = None
    #: The 95% interval of the difference. None for the first model, and for too few rows.
    interval: tuple[float, float] | None = None
    #: `better` or `worse` if the interval is on one side of 0, `same` if it is 0, else `unclear`.
    outcome: str | None = None


@dataclass(frozen=True, kw_only=True)
class ChangedRow:
    """A row whose score differs between the first model and another. The fields are JSON keys."""

    #: Its `file:line`.
    row: str
    question: str
    reference: str
    #: The first model's, and then the other's.
    scores: tuple[float, float]
    #: None where rows are compared by their loss.
    predictions: tuple[str, str] | None


@dataclass(frozen=True, kw_only=True)
class ChangedRows:
    """The rows that one model does better or worse than the first, the largest change first."""

    metric: str
    better: list[ChangedRow]
    worse: list[ChangedRow]


def compare_metrics(
    results: Sequence[ModelResults], scoring: Scoring
) -> dict[str, list[MetricValue]]:
    """Return each metric's value for each model."""
    return dict(_compared_metrics(results, scoring))


def _compared_metrics(
    results: Sequence[ModelResults], scoring: Scoring
) -> Iterator[tuple[str, list[MetricValue]]]:
    # One tokenizer's count serves all, since a loss per token is lower with shorter tokens.
    tokens = results[0].tokens
    losses = [_ratio(-own.logprobs, tokens) for own in results]
    yield "loss", paired_bootstrap(losses, len(tokens), lower_is_better=True)
    if results[0].rejected_logprobs is not None:
        margins = [_mean(own.logprobs - own.rejected_logprobs) for own in results]
        yield "preference_margin", paired_bootstrap(margins, len(tokens), lower_is_better=False)
    for name, metric in scoring.metrics.items():
        values = [own.scores.metrics.get(f"eval_{name}") for own in results]
        if None in values:  # A user's function has failed.
            continue
        statistics: list[Any]
        if isinstance(metric, AllRowsMetric):
            pairs = [[answer.pair for answer in own.answers if answer.is_last] for own in results]
            statistics, rows = list(map(metric.on_resamples, pairs)), len(pairs[0])
        else:
            scores = np.array(
                [[row.get(name, np.nan) for row in own.scores.rows] for own in results]
            )
            is_scored = ~np.isnan(scores).any(0)
            # The turns of one conversation are not independent, so they are resampled together.
            places = np.array([answer.place for answer in results[0].answers])[is_scored]
            _, row_numbers, turns = np.unique(places, return_inverse=True, return_counts=True)
            sums = [np.bincount(row_numbers, own[is_scored]) for own in scores]
            statistics, rows = [_ratio(own, turns) for own in sums], len(turns)
        if rows and all(statistics):
            yield name, paired_bootstrap(statistics, rows, lower_is_better=metric.lower_is_better)
        else:
            yield name, _without_intervals(values)


def _mean(scores: NDArray[Any]) -> Statistic:
    return lambda rows: float(scores[rows].mean())


def _ratio(sums: NDArray[Any], counts: NDArray[Any]) -> Statistic:
    return lambda rows: float(sums[rows].sum() / counts[rows].sum())


def _without_intervals(values: Sequence[Any]) -> list[MetricValue]:
    first, *others = values
    return [MetricValue(value=first), *(MetricValue(value=v, difference=v - first) for v in others)]


def paired_bootstrap(
    statistics: Sequence[Statistic], rows: int, *, lower_is_better: bool
) -> list[MetricValue]:
    """Resample the rows, the same ones for all models, and take percentiles of the differences."""
    values = [statistic(np.arange(rows)) for statistic in statistics]
    if rows < MIN_ROWS:
        return _without_intervals(values)
    random = np.random.default_rng(0)
    resamples = (random.integers(rows, size=rows) for _ in range(RESAMPLES))
    resampled = np.array([[statistic(drawn) for statistic in statistics] for drawn in resamples])
    intervals = np.percentile(resampled - resampled[:, :1], [2.5, 97.5], axis=0).T.tolist()
    compared = [MetricValue(value=values[0])]
    for value, (low, high) in zip(values[1:], intervals[1:]):
        outcome = "same" if low == high == 0 else "unclear"
        if low > 0 or high < 0:
            outcome = "better" if (high < 0) == lower_is_better else "worse"
        difference = value - values[0]
        compared.append(
            MetricValue(value=value, difference=difference, interval=(low, high), outcome=outcome)
        )
    return compared


def changed_rows(
    first: ModelResults,
    other: ModelResults,
    scoring: Scoring,
    describe: Callable[[int, bool], tuple[str, str, str]],
) -> ChangedRows:
    """Compare rows by the first metric that scores rows, or else by their loss.

    `describe` takes a row's number, and whether that counts the answered rows or all. It returns
    the row's place, question and reference.
    """
    name, metric = next(iter(scoring.row_metrics.items()), ("loss", None))
    if metric:
        old, new = (
            np.array([row.get(name, np.nan) for row in r.scores.rows]) for r in (first, other)
        )
        gains = old - new if metric.lower_is_better else new - old
    else:
        old, new = (-results.logprobs / first.tokens for results in (first, other))
        gains = np.where(abs(new - old) > MIN_CHANGE * old, old - new, 0)

    def changed(gains: NDArray[Any]) -> Iterator[ChangedRow]:
        for number in np.argsort(-gains, kind="stable")[: np.count_nonzero(gains > 0)].tolist():
            place, question, reference = describe(number, metric is not None)
            texts = None
            if metric:
                texts = (
                    first.answers[number].pair.prediction.text,
                    other.answers[number].pair.prediction.text,
                )
            scores = float(old[number]), float(new[number])
            yield ChangedRow(
                row=place, question=question, reference=reference, scores=scores, predictions=texts
            )

    return ChangedRows(metric=name, better=list(changed(gains)), worse=list(changed(-gains)))
