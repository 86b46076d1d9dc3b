"""Whether the answer is the reference, but for the white space around it."""

from collections import Counter
from collections.abc import Sequence

from erniekit.data.text.replies import Reply
from erniekit.metrics.metric import MOST_TABLE_ROWS, Metric, Pair, Table, accuracies

LONGEST_CLASS = 60


class ExactMatch(Metric):
    def score(self, prediction: Reply, reference: Reply) -> float:
        return float(prediction.text.strip() == reference.text.strip())

    def table(self, pairs: Sequence[Pair]) -> Table:
        """Where the references are a few short texts that repeat, they are classes."""
        texts = [(said.text.strip(), meant.text.strip()) for said, meant in pairs]
        classes = {meant for _, meant in texts}
        are_few = len(classes) <= MOST_TABLE_ROWS and len(classes) < len(texts)
        if not are_few or max(map(len, classes)) > LONGEST_CLASS:
            return {}
        table = accuracies((meant, said == meant) for said, meant in texts)
        predicted = Counter(said for said, _ in texts)
        for label, figures in table.items():
            right = figures["accuracy"] * figures["rows"]
            figures["precision"] = right / predicted[label] if predicted[label] else None
        return table
