"""Small pieces of wording that errors and reports share."""

import difflib
import re
from collections.abc import Iterable

from rapidfuzz.distance import OSA

# Control characters but tab and newline, direction overrides, and halves of surrogate pairs.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape the characters that a terminal would interpret instead of showing."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def excerpt(value: object, limit: int = 60) -> str:
    """Return the value's `repr`, cut to `limit` characters."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return " Did you mean 'x'?" for the closest choice, or "" if none is close."""
    close = difflib.get_close_matches(word[:100].lower(), list(choices), n=1, cutoff=cutoff)
    return f" Did you mean '{close[0]}'?" if close else ""


def misspelling_of(key: str, keys: Iterable[str]) -> str:
    """Like `did_you_mean`, but only for a clear typo: a similar key may mean something else."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text[:100].lower())

    def is_close(other: str) -> bool:
        typed, meant = letters(key), letters(other)
        # Two letters may be missing or extra, but not replaced: `min` is not `max`.
        if len(meant) >= 10 and abs(len(typed) - len(meant)) == 2:
            return OSA.distance(typed, meant) <= 2
        return OSA.distance(typed, meant) <= (1 if len(meant) >= 4 else 0)

    close = list(filter(is_close, dict.fromkeys(keys)))
    return f" Did you mean '{close[0]}'?" if len(close) == 1 else ""


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 row" and "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Iterable[str], limit: int = 8) -> str:
    """Join the first `limit` names with commas, and say how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
