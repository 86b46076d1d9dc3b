"""Levenshtein's distance in code points, over the longer length: PaddleOCR-VL's NED."""

from rapidfuzz.distance import Levenshtein

from erniekit.data.text.replies import Reply
from erniekit.metrics.metric import Metric


class EditDistance(Metric):
    lower_is_better = True

    def score(self, prediction: Reply, reference: Reply) -> float:
        return Levenshtein.normalized_distance(prediction.text, reference.text)
