"""Task metrics, which compare a model's answer with the reference. Each has a registry line."""

import contextlib
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, SupportsFloat

import regex
from rapidfuzz.distance import Indel, Levenshtein

from erniekit.data.sources.records import parse_json
from erniekit.data.tokenization.replies import Reply
from erniekit.errors import ConfigError, DataError
from erniekit.utils.text import excerpt
from erniekit.utils.user_code import member_of

# WAS-MODULE-DOC What a metric is. Each has a file here, and a line in registry.py.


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


LONGEST_CLASS = 60


class ExactMatch(Metric):
    """Whether the answer is the reference, but for the white space around it."""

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


class EditDistance(Metric):
    """Levenshtein's distance in code points, over the longer length: PaddleOCR-VL's NED."""

    lower_is_better = True

    def score(self, prediction: Reply, reference: Reply) -> float:
        return Levenshtein.normalized_distance(prediction.text, reference.text)


_Path = tuple[str | int, ...]


class JsonFields(Metric):
    """The share of the reference's JSON fields that the answer has right."""

    needs = "a JSON object or list"

    def score(self, prediction: Reply, reference: Reply) -> float | None:
        marks = [is_right for _, is_right in _marks(prediction, reference)]
        return sum(marks) / len(marks) if marks else None

    def table(self, pairs: Sequence[Pair]) -> Table:
        return accuracies((_name(path), mark) for pair in pairs for path, mark in _marks(*pair))


def _marks(prediction: Reply, reference: Reply) -> Iterator[tuple[_Path, bool]]:
    meant = _value_in(reference.text, "{[")
    said = dict(_leaves(_value_in(prediction.text, "[" if isinstance(meant, list) else "{"), ()))
    for path, value in _leaves(meant, ()) if meant is not None else ():
        yield path, path in said and are_equal(said[path], value)


def _value_in(text: str, brackets: str) -> Any:
    """What begins at the first of these brackets, so words or a code fence may be around it."""
    start = min((text.index(bracket) for bracket in brackets if bracket in text), default=len(text))
    try:
        return parse_json(text[start : json.JSONDecoder().raw_decode(text, start)[1]], "It")
    except (ValueError, RecursionError):
        return None


def _leaves(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, key))
    else:
        yield path, value


def _name(path: _Path) -> str:
    return "".join("[]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


class ToolCalls(Metric):
    """Whether the answer makes the reference's calls, with its arguments, in any order."""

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


# A dash after a digit, a Latin letter or a bracket subtracts or joins, and is no sign.
_NUMBER = re.compile(
    r"((?<![\dA-Za-z)])[-−][$€£¥]?)?"
    r"((?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)


class LastNumber(Metric):
    """Whether the answer's last number is the reference's last, as GSM8K is scored."""

    needs = "a number"

    def score(self, prediction: Reply, reference: Reply) -> float | None:
        meant = _last_number(reference.text)
        return None if meant is None else float(_last_number(prediction.text) == meant)


def _last_number(text: str) -> Decimal | None:
    # Full-width commas divide Chinese clauses, and not thousands.
    found = _NUMBER.findall(unicodedata.normalize("NFKC", text.replace("，", " ")))
    if not found:
        return None
    sign, digits = found[-1]
    return Decimal("-" * bool(sign) + digits.replace(",", ""))


# Where a script has no spaces, each character is a word. Google's scorer drops all but a-z and 0-9.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+", regex.V1)


class RougeL(Metric):
    """ROUGE-L's F-measure: the longest common subsequence of words, over the mean length."""

    def score(self, prediction: Reply, reference: Reply) -> float:
        said, meant = (
            _WORD.findall(unicodedata.normalize("NFKC", one.text).lower())
            for one in (prediction, reference)
        )
        if not (said or meant):
            return float(prediction.text.strip() == reference.text.strip())
        return Indel.normalized_similarity(said, meant)  # Which is 2 x common / both lengths.


class CustomMetric(Metric):
    """A user's metric, `file.py:function`, which takes the prediction and the reference as text."""

    needs = "anything for which the function returns a number"

    def __init__(self, setting: str) -> None:
        self._setting, self._function = setting, member_of("eval_metrics", setting, "function")
        if not callable(self._function):
            raise ConfigError(f"eval_metrics: There is no function {setting}. Check its name.")

    def score(self, prediction: Reply, reference: Reply) -> float | None:
        try:
            score = self._function(prediction.text, reference.text)
        except Exception as error:
            raise DataError(
                f"{self._setting} raised {type(error).__name__}: {str(error)[:200]}"
            ) from None
        if score is None:
            return None
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if isinstance(score, SupportsFloat) and 0 <= float(score) <= 1:
                return float(score)
        raise DataError(f"{self._setting} returned {excerpt(score)}, and not 0 to 1")
