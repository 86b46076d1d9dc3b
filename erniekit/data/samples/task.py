"""What a kind of reader takes its rows to mean."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from erniekit.data.rows.parsers import parse_with_pictures
from erniekit.data.samples.sampling import Parsed


@dataclass(frozen=True, kw_only=True)
class Task:
    #: Part of every index's key, so it stays as it is whatever `parse` comes to be called.
    name: str
    #: What a record of a known format becomes.
    parse: Callable[[Any], Parsed]
    uses_template: bool = True
    #: Whether its rows may have pictures, if the model takes them, and whether it must take them.
    reads_pictures: bool = False
    needs_tower: bool = False
    #: What a branch's side means, where samples have sides.
    verdicts: tuple[str, ...] = ()
    #: A batch's keys beside the usual ones -> the arrays of the forest that they hold.
    batch_keys: Mapping[str, str] = field(default_factory=dict)

    def read(self, record: Any) -> Parsed:
        return (
            parse_with_pictures(self.parse, record) if self.reads_pictures else self.parse(record)
        )
