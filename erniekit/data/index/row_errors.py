"""One cause in many rows is one message, with a count and the first few lines."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from erniekit.utils.text import counted

#: Of each group.
SHOWN_PLACES = 5
MAX_GROUPS = 200

# Numbers, and the row's own text where a message quotes it. A quoted name is part of the cause.
_PARTICULARS = re.compile(
    r"""\(.*\)|[\[{].*(?:[\]}]|\.\.\.)|(?<= is )['"].*(?:['"]|\.\.\.)(?=\. )|\d[\d,.]*"""
)


@dataclass
class RowErrorGroup:
    #: The first row's.
    message: str
    count: int = 0
    #: File and line.
    places: list[tuple[str, int]] = field(default_factory=list)

    def __str__(self) -> str:
        (file, line), *others = self.places
        if self.count == 1:
            return f"{file}:{line}: {self.message}"
        is_one_file = all(other == file for other, _ in others)
        listed = ", ".join(str(line) if is_one_file else f"{name}:{line}" for name, line in others)
        lines = f"line{'s' * (len(others) > 1)} " * is_one_file
        more = ", ..." * (self.count > len(self.places))
        return (
            f"{file}:{line}: {self.message} "
            f"({counted(self.count, 'row')} like this: also {lines}{listed}{more})"
        )


class RowErrorGroups:
    """In the order of their first rows. Beyond MAX_GROUPS causes, rows are only counted."""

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
        groups = list(self)
        rest = self._ungrouped + sum(group.count for group in groups[most:])
        more = [f"... and {rest:,} more. `erniekit check --json` lists all."] * bool(rest)
        return [*map(str, groups[:most]), *more]
