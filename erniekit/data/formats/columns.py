"""The `columns` setting: known fields made from the user's own."""

import re
from collections.abc import Iterable, Iterator, Set
from typing import Any

from erniekit.data.formats import detection
from erniekit.data.formats.base import LABELS, LOOSE_LABELS, PAIR_FIELDS
from erniekit.data.formats.fields import WITHIN_MESSAGES, Fields, Notes, UnknownFields, as_override
from erniekit.data.formats.images import IMAGE_FIELDS
from erniekit.data.formats.values import text_of
from erniekit.data.sources.records import Cells
from erniekit.errors import ConfigError, DataError
from erniekit.utils.text import did_you_mean, excerpt

# A name in a pattern has no quote, so that a pattern may be JSON.
_PLACE = re.compile(r'\{\{|\}\}|\{([^{}"]+)\}')
_ALIKE = tuple(map(set, PAIR_FIELDS))
_SIDES = {name for pair in detection.CANDIDATES for name in pair}


class Columns:
    """A value is a column's name, a pattern such as `{Channel}: {Message}`, or empty for none."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._pairs = dict(pairs)
        known = detection.readable_fields().union(IMAGE_FIELDS)
        for ours, theirs in self._pairs.items():
            if theirs and ours not in known:
                raise ConfigError(
                    f"columns: '{ours}' is no known field.{did_you_mean(ours, known)} The known "
                    "field goes first and your name second, as in prompt:Message. For a pattern "
                    'with commas, write columns={prompt: "{A}, b: {B}"}.'
                )
        #: For each known field, the columns that it is made from.
        self._needs = {ours: _names_in(theirs) for ours, theirs in self._pairs.items() if theirs}
        self._as_ours = {n.lower(): ours for ours, names in self._needs.items() for n in names}

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def needed(self) -> list[str]:
        return list(dict.fromkeys(name for names in self._needs.values() for name in names))

    def as_ours(self, name: str) -> str:
        return self._as_ours.get(name.lower(), name)

    def found_in(self, fields: Fields) -> Iterator[str]:
        return (name for name in self.needed() if name.lower() in fields.spelled)

    def apply(self, fields: Fields) -> Fields:
        """A row without any of the columns is left as it is."""
        made = {
            ours: value for ours in self._needs if (value := self._make(ours, fields)) is not None
        }
        fields.unread()  # Raises if a column that was read is there twice.
        for name, ours in self._as_ours.items():
            if ours in made:
                fields.pop(name, None)
        for ours in self._pairs.keys() - self._needs.keys():
            fields.pop(ours, None)
        for ours in (*made, *self._passed_over(made.keys())):
            fields.hide(ours)
        # A mapped prompt must win over a column that happens to mark another format.
        forms = detection.formats().values()
        if mapped := [form for form in forms if not made.keys().isdisjoint(form.markers)]:
            detection.hide_rivals(fields, mapped)
        kind = Cells if fields.are_cells else dict
        kept = {fields.spelled[name]: fields.peek(name) for name in fields}
        return Fields(kind(kept | made), fields.notes)

    def check(self, fields: Fields) -> None:
        """Raise if the row lacks a column that the user mapped."""
        for name in self.needed():
            if name.lower() not in fields.spelled:
                hint = close_column(name, fields.spelled.values()) or " Map one of those."
                raise DataError(f"columns names {name!r}, and the row has {fields.names()}.{hint}")

    def remedy_without(self, *names: str) -> str:
        """The words for a command line that keep the present mapping, and leave these out."""
        what = "these fields" if names[1:] else "the field"
        return f"To leave {what} out, add {as_override(self._pairs | dict.fromkeys(names, ''))}"

    def check_left_out(self, notes: Notes) -> None:
        """Raise for the first of a row's refused fields that the user has not left out."""
        left_out = {name for name, theirs in self._pairs.items() if not theirs}
        names = [
            name
            for name in notes.refused
            if left_out.isdisjoint((name, name.removeprefix(WITHIN_MESSAGES)))
        ]
        if not names:
            return
        fault = notes.refused[names[0]]
        if mapping := notes.suggested.get(names[0]):
            fault += f" To read it, add {as_override(self._pairs | mapping)}."
        raise DataError(f"{fault} {self.remedy_without(*map(_shortest, names[:20]))}")

    def reworded(self, error: UnknownFields) -> UnknownFields:
        """With the present mapping in the one that it offers, since that would replace this."""
        if not (error.guess and self):
            return error
        offered = error.guess.columns
        kept = {
            ours: theirs for ours, theirs in self._pairs.items() if ours not in offered.values()
        }
        whole = {ours: self._pairs.get(name) or name for ours, name in offered.items()} | kept
        return UnknownFields(str(error).replace(as_override(offered), as_override(whole)))

    def _passed_over(self, made: Set[str]) -> Iterator[str]:
        """Who maps a question or an answer has chosen it over the row's others."""
        for names in _ALIKE:
            if made & names:
                yield from sorted(names - made)
        if _SIDES & self._as_ours.keys() and not made & _SIDES:
            yield from sorted(_SIDES)

    def _make(self, ours: str, fields: Fields) -> Any:
        pattern, names = self._pairs[ours], self._needs[ours]
        if names == [pattern] or pattern.lower() in fields.spelled:
            return fields.get(pattern.lower())
        if not any(name.lower() in fields.spelled for name in names):
            return None
        if missing := [name for name in names if name.lower() not in fields.spelled]:
            hint = close_column(missing[0], fields.spelled.values()) or " Add it, even if empty."
            raise DataError(
                f"columns names {missing[0]!r}, and the row has {fields.names()}.{hint}"
            )
        cells = {name: text_of(fields.get(name.lower(), ""), name) for name in names}
        if not any(map(str.strip, cells.values())):
            return ""  # The pattern's own words must not hide that the row is empty.
        # Braces are doubled throughout, or else two in a row close two objects of JSON.
        width = 1 if "{{" in pattern else 2
        return _PLACE.sub(lambda at: cells[at[1].strip()] if at[1] else at[0][:width], pattern)


def close_column(name: str, columns: Iterable[str]) -> str:
    """A hint, in the user's own spelling."""
    spelled = {str(column).lower(): column for column in columns}
    close = did_you_mean(name, spelled, cutoff=0.5)
    return next((f" Did you mean {excerpt(spelled[c])}?" for c in spelled if f"'{c}'" in close), "")


def _shortest(name: str) -> str:
    """A key within a message needs its prefix if the bare name would drop the row's label too."""
    bare = name.removeprefix(WITHIN_MESSAGES)
    return name if bare in (*LABELS, *LOOSE_LABELS) else bare


def _names_in(value: str) -> list[str]:
    return [name.strip() for name in _PLACE.findall(value) if name] or [value]
