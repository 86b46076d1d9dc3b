"""ROUGE-L's F-measure: the longest common subsequence of words, over the mean length."""

import unicodedata

import regex
from rapidfuzz.distance import Indel

from erniekit.data.text.replies import Reply
from erniekit.metrics.metric import Metric

# Where a script has no spaces, each character is a word. Google's scorer drops all but a-z and 0-9.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+", regex.V1)


class RougeL(Metric):
    def score(self, prediction: Reply, reference: Reply) -> float:
        said, meant = (
            _WORD.findall(unicodedata.normalize("NFKC", one.text).lower())
            for one in (prediction, reference)
        )
        if not (said or meant):
            return float(prediction.text.strip() == reference.text.strip())
        return Indel.normalized_similarity(said, meant)  # Which is 2 x common / both lengths.
