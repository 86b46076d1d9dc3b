"""A classifier's metrics and report: by class, as a confusion matrix, and by confidence.

The classes are the distinct references. An answer that is none of them is wrong, and is no class.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.evaluation.metrics import AllRowsMetric, ExactMatch, Pair

#: The metrics that are reported together.
CLASSIFIER_METRICS = ("accuracy", "precision", "recall", "f1")
#: In the confusion matrix, an answer that no row has as its reference.
OTHER = "(other)"
_THRESHOLDS = (0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
_SHOWN_CLASSES, _SHOWN_CONFUSIONS = 30, 10

Rows = list[list[Any]]


class _Labels(NamedTuple):
    """Rows' references and predictions as numbers of `classes`. One more stands for no class."""

    #: The commonest first.
    classes: list[str]
    expected: NDArray[np.int64]
    predicted: NDArray[np.int64]

    @classmethod
    def from_pairs(cls, pairs: Sequence[Pair]) -> "_Labels":
        references = [pair.reference.text.strip() for pair in pairs]
        counts = Counter(references)
        classes = sorted(counts, key=lambda label: (-counts[label], label))
        numbers = {label: number for number, label in enumerate(classes)}
        predicted = [numbers.get(pair.prediction.text.strip(), len(classes)) for pair in pairs]
        return cls(classes, np.array([numbers[text] for text in references]), np.array(predicted))

    def by_class(self, rows: Any = slice(None)) -> dict[str, NDArray[Any]]:
        """Score each class on these rows. One that is never predicted has a precision of 0."""
        expected, predicted, count = self.expected[rows], self.predicted[rows], len(self.classes)
        actual, claimed, right = (
            np.bincount(labels, minlength=count)[:count]
            for labels in (expected, predicted, expected[expected == predicted])
        )
        return {
            "rows": actual,
            "precision": right / np.maximum(claimed, 1),
            "recall": right / np.maximum(actual, 1),
            "f1": 2 * right / np.maximum(actual + claimed, 1),
        }


class Accuracy(ExactMatch):
    """The share of rows whose answer is their class."""


class _MacroAverage(AllRowsMetric):
    """The mean of one of the classes' scores, in which a rare class counts like a common one."""

    name: str

    def score_all(self, pairs: Sequence[Pair]) -> float:
        return self.on_resamples(pairs)(slice(None))

    def on_resamples(self, pairs: Sequence[Pair]) -> Callable[[Any], float]:
        labels = _Labels.from_pairs(pairs)

        def average(rows: Any) -> float:
            scores = labels.by_class(rows)
            return float(scores[self.name][scores["rows"] > 0].mean())

        return average


class Precision(_MacroAverage):
    """Of the rows that are given a class, the share that have it."""

    name = "precision"


class Recall(_MacroAverage):
    """Of the rows that have a class, the share that are given it."""

    name = "recall"


class F1(_MacroAverage):
    """The harmonic mean of a class's precision and recall."""

    name = "f1"


def classification_report(pairs: Sequence[Pair]) -> dict[str, Any]:
    """Return `classes`, with each one's scores, and `confusion_matrix`, without its zeros."""
    labels = _Labels.from_pairs(pairs)
    scores = labels.by_class()
    classes = {
        label: {name: values[number].item() for name, values in scores.items()}
        for number, label in enumerate(labels.classes)
    }
    names, matrix = [*labels.classes, OTHER], dict[str, dict[str, int]]()
    for (expected, predicted), rows in sorted(Counter(zip(*labels[1:])).items()):
        matrix.setdefault(names[expected], {})[names[predicted]] = rows
    return {"classes": classes, "confusion_matrix": matrix}


def accuracy_by_confidence(confidences: Sequence[float], scores: Sequence[float]) -> list[Any]:
    """For some thresholds, return the share of rows that reach it, and their accuracy."""
    table = []
    for threshold in _THRESHOLDS:
        kept = np.array(scores)[np.array(confidences) >= threshold]
        if len(kept):
            share, accuracy = len(kept) / len(scores), float(kept.mean())
            table.append(
                {"threshold": threshold, "rows": len(kept), "kept": share, "accuracy": accuracy}
            )
    return table


def classifier_tables(result: Mapping[str, Any], max_columns: int = 12) -> Iterator[Rows]:
    """Yield the tables of an evaluation's result, each with a header row.

    With more classes than `max_columns`, the commonest confusions stand for the matrix.
    """
    if classes := result.get("classes"):
        rows: Rows = [[f"  {label}", *scores.values()] for label, scores in classes.items()]
        if rest := rows[_SHOWN_CLASSES:]:
            more = [f"  ({len(rest)} more)", sum(row[1] for row in rest)]
            rows[_SHOWN_CLASSES:] = [[*more, None, None, None]]
        macro = np.mean([[*scores.values()][1:] for scores in classes.values()], 0).tolist()
        total = ["macro average", sum(row[1] for row in rows), *macro]
        yield [["class", "rows", "precision", "recall", "f1"], *rows, total]
        matrix = result["confusion_matrix"]
        table = _matrix_table(matrix) if len(matrix) <= max_columns else _confusions_table(matrix)
        if table[1:]:
            yield table
    if thresholds := result.get("accuracy_by_confidence"):
        # Of thresholds that keep the same rows, the highest says most.
        thresholds = {line["rows"]: line for line in thresholds}.values()
        rows = [
            [f"  {t['threshold']:g}", t["rows"], f"{t['kept']:.1%}", f"{t['accuracy']:.1%}"]
            for t in thresholds
        ]
        yield [["confidence at least", "rows kept", "share kept", "accuracy"], *rows]


def _matrix_table(matrix: Mapping[str, Mapping[str, int]]) -> Rows:
    """Number the classes, since their names would make the columns too wide."""
    has_others = any(OTHER in counts for counts in matrix.values())
    others = [OTHER] if has_others else []
    rows = [
        [f"  {number} {label}", *(counts.get(column, 0) for column in (*matrix, *others))]
        for number, (label, counts) in enumerate(matrix.items(), 1)
    ]
    return [
        ["confusion matrix: predicted as", *map(str, range(1, len(matrix) + 1)), *others],
        *rows,
    ]


def _confusions_table(matrix: Mapping[str, Mapping[str, int]]) -> Rows:
    confusions: Rows = [
        [f"  {label}", predicted, rows]
        for label, counts in matrix.items()
        for predicted, rows in counts.items()
        if predicted != label
    ]
    confusions.sort(key=lambda confusion: -confusion[2])
    return [["most confused", "predicted as", "rows"], *confusions[:_SHOWN_CONFUSIONS]]
