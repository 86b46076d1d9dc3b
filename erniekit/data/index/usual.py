"""What all of the rows have in their prompts, which the tuned model then expects."""

from collections.abc import Iterable, Iterator
from typing import Any

from erniekit.data.rows.conversation import Document, Preference
from erniekit.data.samples.sampling import Parsed

#: `system`, `tools` and the template's `switches`. A value is None where the rows differ in it.
Usual = dict[str, Any]


def of_rows(rows: Iterable[Parsed]) -> Usual:
    return in_common(_openings(rows))


def in_common(all_of: Iterable[Usual]) -> Usual:
    common: Usual = {}
    for one in all_of:
        for key, value in one.items():
            if common.setdefault(key, value) != value:
                common[key] = None
    return common


def _openings(rows: Iterable[Parsed]) -> Iterator[Usual]:
    for row in rows:
        talk = row.chosen if isinstance(row, Preference) else row
        if not isinstance(talk, Document):
            first = talk.messages[0]
            variables = talk.notes.thinking_switch | talk.variables
            yield {
                "system": first.content if first.role == "system" else "",
                "tools": talk.tools,
                "switches": {name: on for name, on in variables.items() if isinstance(on, bool)},
            }
