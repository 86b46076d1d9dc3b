"""What a row says of its answers' worth: good or bad, or how far apart two of them are."""

import math
import re
from typing import Any

from erniekit.data.rows.common import LABELS
from erniekit.data.rows.fields import Fields, Unwanted
from erniekit.data.rows.values import as_flag, structure_of
from erniekit.errors import DataError
from erniekit.messages import excerpt

_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_WORDS = {
    **dict.fromkeys(("good", "up", "desirable", "👍"), True),
    **dict.fromkeys(("bad", "down", "undesirable", "👎", "-1"), False),
}
_SCORES = (
    ("score_chosen", "score_rejected"),
    ("chosen_score", "rejected_score"),
    ("chosen_rating", "rejected_rating"),
)
_GAPS = ("score_delta", "margin")


def taken_verdict(fields: Fields) -> bool:
    """Takes the label out of the row, where it would mean that a bad answer is not trained."""
    verdicts = set()
    for name in filter(fields.has, LABELS):
        value = structure_of(fields[name])
        lone = value[0] if isinstance(value, list) and len(value) == 1 else value
        if (verdict := _WORDS.get(str(lone).strip().lower(), as_flag(lone))) is None:
            raise Unwanted(
                f"'{fields.spelled[name]}' is {excerpt(value)}. Give true if the last answer is "
                "good, and false if it is bad.",
                name,
            )
        verdicts.add(verdict)
    fields.unread()  # Two spellings of the name that disagree are a fault.
    if not verdicts:
        raise DataError(
            "The row does not say whether its answer is good. Add 'label', true or false, or map "
            "your field, as in columns=label:YOUR_FIELD."
        )
    if len(verdicts) > 1:
        raise DataError(f"{' and '.join(map(repr, LABELS))} disagree. Keep one.")
    for name in LABELS:
        fields.pop(name, None)
    return verdicts.pop()


def gap_of(fields: Fields) -> float | None:
    """The chosen answer's score, less the rejected one's."""
    for names in (*zip(_GAPS), *_SCORES):
        first, *others = numbers = [_number(fields.peek(name)) for name in names]
        if all(map(math.isfinite, numbers)):
            typed = [str(fields.get(name)).strip() for name in names]
            # 1,500 may be one and a half. Such a row has no gap, which offset_alpha refuses.
            if any(map(_THOUSANDS.fullmatch, typed)):
                return None
            return first - sum(others)
    ranks = structure_of(fields.peek("sort"))
    if isinstance(ranks, list) and len(ranks) == 2:
        gap = abs(_number(ranks[0]) - _number(ranks[1]))
        return gap if math.isfinite(gap) else None
    return None


def _number(value: Any) -> float:
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
