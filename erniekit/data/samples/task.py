"""What a kind of reader takes its rows to mean."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from erniekit.data.samples.sampling import Parsed


@dataclass(frozen=True, kw_only=True)
class Task:
    #: Part of every index's key, so it stays as it is whatever `parse` comes to be called.
    name: str
    #: What a record of a known format becomes.
    parse: Callable[[Any], Parsed]
    uses_template: bool = True
    #: A batch's keys beside the usual ones -> the arrays of the forest that they hold.
    batch_keys: Mapping[str, str] = field(default_factory=dict)
