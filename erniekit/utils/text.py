"""Small pieces of wording that errors and reports share."""

import difflib
import re
from collections.abc import Iterable

from rapidfuzz.distance import OSA

# Control characters but tab and newline, direction overrides, and halves of surrogate pairs.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def excerpt(value: object, limit: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(word[:100].lower(), list(choices), n=1, cutoff=cutoff)
    return f" Did you mean '{close[0]}'?" if close else ""


def misspelling_of(key: str, keys: Iterable[str]) -> str:
    """A hint for a mistyped key alone. One that only looks alike may mean something else."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text[:100].lower())

    def is_close(other: str) -> bool:
        typed, meant = letters(key), letters(other)
        # Two letters may be missing or extra, but not replaced: `min` is not `max`.
        is_long = len(meant) >= 10 and abs(len(typed) - len(meant)) == 2
        return OSA.distance(typed, meant) <= (2 if is_long else len(meant) >= 4)

    close = list(filter(is_close, dict.fromkeys(keys)))
    return f" Did you mean '{close[0]}'?" if len(close) == 1 else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Iterable[str], limit: int = 8) -> str:
    listed = list(names)
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
