"""What a metric is. Each has a file here, and a line in registry.py."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from erniekit.data.text.replies import Reply

#: A class or a field -> its figures, among them `rows` and `accuracy`.
Table = dict[str, dict[str, Any]]

MOST_TABLE_ROWS = 30


class Pair(NamedTuple):
    prediction: Reply
    reference: Reply


class Metric:
    """Its figure is the mean of its rows' scores."""

    lower_is_better = False
    #: Whether it compares tool calls, and so also wants the calls that come before a last answer.
    reads_calls = False
    #: What a reference must have to be scored.
    needs = "an answer"

    def score(self, prediction: Reply, reference: Reply) -> float | None:
        """From 0 to 1, or None for a reference that it cannot judge by."""
        raise NotImplementedError

    def table(self, pairs: Sequence[Pair]) -> Table:
        return {}


def accuracies(marks: Iterable[tuple[str, bool]]) -> Table:
    """By label, with the commonest first."""
    by_label = defaultdict(list)
    for label, is_right in marks:
        by_label[label].append(is_right)
    ranked = sorted(by_label.items(), key=lambda item: (-len(item[1]), item[0]))
    return {
        label: {"rows": len(own), "accuracy": sum(own) / len(own)}
        for label, own in ranked[:MOST_TABLE_ROWS]
    }


def are_equal(first: Any, second: Any) -> bool:
    """As JSON values. To Python, true is 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return isinstance(first, bool) == isinstance(second, bool) and first == second
