"""Task metrics, which compare a model's answer with the reference. Each has a registry line."""

import contextlib
import inspect
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, SupportsFloat

import regex
from rapidfuzz.distance import Indel, Levenshtein

from erniekit.data.sources.records import parse_json
from erniekit.data.tokenization.replies import Reply
from erniekit.errors import ConfigError, DataError
from erniekit.utils.text import excerpt
from erniekit.utils.user_code import load_user_object

#: A field or a kind of row -> its `rows` and `accuracy`.
Table = dict[str, dict[str, Any]]
_Path = tuple[str | int, ...]

MAX_TABLE_ROWS = 30
#: An answer with more characters is no class label.
MAX_LABEL_LENGTH = 60
# A dash after a digit, a Latin letter or a bracket subtracts or joins, and is no sign.
_NUMBER = re.compile(
    r"((?<![\dA-Za-z)])[-−][$€£¥]?)?"
    r"((?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)
# Where a script has no spaces, each character is a word. Google's scorer drops all but a-z and 0-9.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+", regex.V1)


class Pair(NamedTuple):
    """A model's answer, and the answer that it should have given."""

    prediction: Reply
    reference: Reply


class Metric:
    """The base class of metrics. A metric scores each row, and is reported as their mean."""

    lower_is_better = False
    #: Whether it compares tool calls, and so also wants the calls that come before a last answer.
    reads_calls = False
    #: What a reference must have to be scored.
    needs = "an answer"

    def score(self, prediction: Reply, reference: Reply) -> float | None:
        """Return a score from 0 to 1, or None if this metric cannot score this reference."""
        raise NotImplementedError

    def table(self, pairs: Sequence[Pair]) -> Table:
        """Break the result down by field or kind of row, if this metric has such a thing."""
        return {}


class AllRowsMetric(Metric):
    """The base class of metrics that are no mean of rows' scores, such as F1."""

    def score(self, prediction: Reply, reference: Reply) -> None:
        return None

    def score_all(self, pairs: Sequence[Pair]) -> float:
        raise NotImplementedError

    def on_resamples(self, pairs: Sequence[Pair]) -> Callable[[Any], float] | None:
        """Return a quick `score_all` of the pairs with given numbers, for a bootstrap, or None."""
        return None


def accuracies(results: Iterable[tuple[str, bool]]) -> Table:
    """Tabulate (label, is right) pairs by label, with the commonest first."""
    by_label = defaultdict(list)
    for label, is_right in results:
        by_label[label].append(is_right)
    ranked = sorted(by_label.items(), key=lambda item: (-len(item[1]), item[0]))
    return {
        label: {"rows": len(hits), "accuracy": sum(hits) / len(hits)}
        for label, hits in ranked[:MAX_TABLE_ROWS]
    }


def are_equal(first: Any, second: Any) -> bool:
    """Compare as JSON values, where true is not 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return isinstance(first, bool) == isinstance(second, bool) and first == second


class ExactMatch(Metric):
    """Whether the answer is the reference, but for the white space around it."""

    def score(self, prediction: Reply, reference: Reply) -> float:
        return float(prediction.text.strip() == reference.text.strip())


class EditDistance(Metric):
    """Levenshtein's distance in code points, over the longer length: PaddleOCR-VL's NED."""

    lower_is_better = True

    def score(self, prediction: Reply, reference: Reply) -> float:
        return Levenshtein.normalized_distance(prediction.text, reference.text)


class JsonFields(Metric):
    """The share of the reference's JSON fields that the answer has right."""

    needs = "a JSON object or list"

    def score(self, prediction: Reply, reference: Reply) -> float | None:
        hits = [is_right for _, is_right in _field_results(prediction, reference)]
        return sum(hits) / len(hits) if hits else None

    def table(self, pairs: Sequence[Pair]) -> Table:
        results = (result for pair in pairs for result in _field_results(*pair))
        return accuracies((_field_name(path), is_right) for path, is_right in results)


def _field_results(prediction: Reply, reference: Reply) -> Iterator[tuple[_Path, bool]]:
    """Yield the path of each field in the reference, and whether the prediction has it right."""
    expected = _find_json(reference.text, "{[")
    if expected is None:
        return
    bracket = "[" if isinstance(expected, list) else "{"
    predicted = dict(_leaves(_find_json(prediction.text, bracket), ()))
    for path, value in _leaves(expected, ()):
        yield path, path in predicted and are_equal(predicted[path], value)


def _find_json(text: str, brackets: str) -> Any:
    """Parse the JSON at the first of these brackets. Words or a code fence may be around it."""
    start = min((text.index(bracket) for bracket in brackets if bracket in text), default=len(text))
    try:
        return parse_json(text[start : json.JSONDecoder().raw_decode(text, start)[1]], "It")
    except (ValueError, RecursionError):
        return None


def _leaves(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _leaves(item, (*path, key))
    else:
        yield path, value


def _field_name(path: _Path) -> str:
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
        """Split the rows by whether a call is due. Never calling is right for all the others."""
        labels = ("a call is due" if p.reference.tool_calls else "no call is due" for p in pairs)
        return accuracies(zip(labels, (self.score(*pair) > 0 for pair in pairs)))


class LastNumber(Metric):
    """Whether the answer's last number is the reference's last, as GSM8K is scored."""

    needs = "a number"

    def score(self, prediction: Reply, reference: Reply) -> float | None:
        expected = _last_number(reference.text)
        return None if expected is None else float(_last_number(prediction.text) == expected)


def _last_number(text: str) -> Decimal | None:
    # Full-width commas divide Chinese clauses, and not thousands.
    found = _NUMBER.findall(unicodedata.normalize("NFKC", text.replace("，", " ")))
    if not found:
        return None
    sign, digits = found[-1]
    return Decimal(("-" if sign else "") + digits.replace(",", ""))


class RougeL(Metric):
    """ROUGE-L's F-measure: the longest common subsequence of words, over the mean length."""

    def score(self, prediction: Reply, reference: Reply) -> float:
        predicted, expected = (
            _WORD.findall(unicodedata.normalize("NFKC", reply.text).lower())
            for reply in (prediction, reference)
        )
        if not (predicted or expected):
            return float(prediction.text.strip() == reference.text.strip())
        # This is 2 x the common length / the sum of both lengths.
        return Indel.normalized_similarity(predicted, expected)


def load_custom_metric(setting: str) -> Metric:
    """Load a user's `file.py:function`. The names of its parameters tell which kind it is."""
    function = load_user_object("eval_metrics", setting, "function")
    if not callable(function):
        raise ConfigError(f"eval_metrics: There is no function {setting}. Check its name.")
    with contextlib.suppress(ValueError):  # A built-in function has no signature.
        if inspect.signature(function).parameters.keys() >= {"predictions", "references"}:
            return CustomAllRowsMetric(setting, function)
    return CustomRowMetric(setting, function)


class CustomMetric(Metric):
    """A user's function, which gets answers as text. Its errors become DataError."""

    #: How it is called, for error messages.
    usage: str

    def __init__(self, setting: str, function: Callable[..., Any]) -> None:
        self._setting, self._function = setting, function

    def _call(self, *arguments: Any, **named: Any) -> Any:
        try:
            return self._function(*arguments, **named)
        except Exception as error:
            raise DataError(
                f"{self._setting} raised {type(error).__name__}: {str(error)[:200]}"
            ) from None


class CustomRowMetric(CustomMetric):
    """A user's `function(prediction, reference)`."""

    needs = "anything for which the function returns a number"
    usage = "It gets (prediction, reference) as text"

    def score(self, prediction: Reply, reference: Reply) -> float | None:
        score = self._call(prediction.text, reference.text)
        if score is None:
            return None
        if 0 <= _as_number(score) <= 1:
            return float(score)
        raise DataError(f"{self._setting} returned {excerpt(score)}, and not 0 to 1")


class CustomAllRowsMetric(CustomMetric, AllRowsMetric):
    """A user's `function(predictions, references)`, which sees all rows at once."""

    usage = "It gets (predictions, references) as lists of texts"

    def score_all(self, pairs: Sequence[Pair]) -> float:
        score = self._call(
            predictions=[pair.prediction.text for pair in pairs],
            references=[pair.reference.text for pair in pairs],
        )
        if math.isfinite(_as_number(score)):
            return float(score)
        raise DataError(f"{self._setting} returned {excerpt(score)}, and not a number")


def _as_number(value: Any) -> float:
    """Return NaN for a value that is no number."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, SupportsFloat):
            return float(value)
    return math.nan
