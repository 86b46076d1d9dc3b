"""Whether the answer makes the reference's calls, with its arguments, in any order."""

from collections.abc import Sequence

from erniekit.data.text.replies import Reply
from erniekit.metrics.metric import Metric, Pair, Table, accuracies, are_equal


class ToolCalls(Metric):
    reads_calls = True

    def score(self, prediction: Reply, reference: Reply) -> float:
        unmatched = list(prediction.tool_calls)
        for call in reference.tool_calls:
            same = [number for number, other in enumerate(unmatched) if are_equal(other, call)]
            if not same:
                return 0.0
            del unmatched[same[0]]
        return float(not unmatched)

    def table(self, pairs: Sequence[Pair]) -> Table:
        """A model that never calls is right wherever no call is due, so the two are kept apart."""
        return accuracies(
            (
                "a call is due" if pair.reference.tool_calls else "no call is due",
                self.score(*pair) > 0,
            )
            for pair in pairs
        )
