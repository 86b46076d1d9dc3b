"""Group the errors of many rows by cause: one message each, with a count and the first lines."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from erniekit.utils.text import counted

#: How many places are listed for each group.
SHOWN_PLACES = 5
MAX_GROUPS = 200

# Numbers, and the row's own text where a message quotes it. A quoted name is part of the cause.
_PARTICULARS = re.compile(
    r"""\(.*\)|[\[{].*(?:[\]}]|\.\.\.)|(?<= is )['"].*(?:['"]|\.\.\.)(?=\. )|\d[\d,.]*"""
)


@dataclass
class RowErrorGroup:
    """The rows whose errors have one cause."""

    #: The message of the first row.
    message: str
    count: int = 0
    #: File and line.
    places: list[tuple[str, int]] = field(default_factory=list)

    def to_json(self) -> dict[str, object]:
        """Return the form in which an index's manifest stores it."""
        return {"message": self.message, "count": self.count, "places": self.places}

    def __str__(self) -> str:
        (file, line), *others = self.places
        if self.count == 1:
            return f"{file}:{line}: {self.message}"
        if all(name == file for name, _ in others):
            listed = "lines " if len(others) > 1 else "line "
            listed += ", ".join(str(number) for _, number in others)
        else:
            listed = ", ".join(f"{name}:{number}" for name, number in others)
        if self.count > len(self.places):
            listed += ", ..."
        rows = counted(self.count, "row")
        return f"{file}:{line}: {self.message} ({rows} like this: also {listed})"


class RowErrorGroups:
    """Row errors by cause, in order of appearance. Beyond MAX_GROUPS, rows are only counted."""

    def __init__(self) -> None:
        self._groups: dict[str, RowErrorGroup] = {}
        self._ungrouped = 0

    def __iter__(self) -> Iterator[RowErrorGroup]:
        return iter(self._groups.values())

    def add(self, message: str, places: Iterable[tuple[str, int]], count: int = 1) -> None:
        cause = _PARTICULARS.sub("", message)
        if cause not in self._groups:
            if len(self._groups) == MAX_GROUPS:
                self._ungrouped += count
                return
            self._groups[cause] = RowErrorGroup(message)
        group = self._groups[cause]
        group.count += count
        group.places += list(places)[: SHOWN_PLACES - len(group.places)]

    def lines(self, most: int = MAX_GROUPS) -> list[str]:
        """Return a line for each of the first `most` groups, and one that counts the other rows."""
        groups = list(self)
        rest = self._ungrouped + sum(group.count for group in groups[most:])
        lines = [str(group) for group in groups[:most]]
        if rest:
            lines.append(f"... and {rest:,} more. `erniekit check --json` lists all.")
        return lines
