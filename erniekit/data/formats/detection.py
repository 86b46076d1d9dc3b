"""Which format a row has, and what became of each of its fields."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from erniekit import registry
from erniekit.data.formats.base import LABELS, LOOSE_LABELS, RowFormat
from erniekit.data.formats.conversation import Message
from erniekit.data.formats.fields import MEDIA, Fields, Unwanted, no_media
from erniekit.data.formats.messages import ROLE_FIELDS, are_messages
from erniekit.data.formats.tools import TOOL_FIELDS
from erniekit.data.formats.unsupported import effect_of
from erniekit.data.formats.values import structure_of
from erniekit.errors import DataError
from erniekit.utils.text import excerpt

#: The names of a preference row's two answers, beside a prompt of any format.
CANDIDATES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("chosen_messages", "rejected_messages"),
)
#: A worse answer, or a worse conversation, for a row that is whole without it.
ALTERNATIVES = ("rejected_response", "rejected_messages")
SYSTEM_FIELDS = ("system", "system_prompt", "systeminstruction", "system_instruction")
VARIABLES = "chat_template_kwargs"
_OF_EVERY_FORMAT = (*SYSTEM_FIELDS, *TOOL_FIELDS, *LABELS, *ALTERNATIVES, VARIABLES)
#: What these hold belongs before an answer, so finding it in an answer is no excuse.
_OF_PROMPTS = ("input", "context", "instruction", "question", "query", "prompt", *SYSTEM_FIELDS)


@cache
def formats() -> dict[str, RowFormat]:
    return {name: registry.load(line)() for name, line in registry.ROW_FORMATS.items()}


@cache
def known_fields() -> frozenset[str]:
    own = ((*form.markers, *form.fields) for form in formats().values())
    return frozenset(_OF_EVERY_FORMAT).union(*CANDIDATES, *own)


@cache
def readable_fields() -> frozenset[str]:
    return known_fields().union(LOOSE_LABELS, *(form.loose for form in formats().values()))


def fields_of(record: Any) -> Fields:
    """A bare list is a list of messages, or of Qianfan's exchanges."""
    if isinstance(record, Fields):
        return record
    if isinstance(record, dict):
        return Fields(record)
    if not isinstance(record, list):
        raise DataError(f"The row is {excerpt(record)}. Give an object with named fields.")
    has_exchanges = record and isinstance(record[0], dict) and not are_messages(record)
    return Fields({"conversation" if has_exchanges else "messages": record})


def format_of(fields: Fields) -> RowFormat | None:
    """A table has every column in every row, so a marker that is filled in wins over a blank."""
    blank = None
    for form in formats().values():
        if form.recognises(fields):
            if not form.markers or any(map(fields.has, form.markers)):
                return form
            blank = blank or form
    return blank


def header_strength(names: Iterable[str]) -> int:
    """How well a table's row reads as column names: 0 not at all, 1 by one name, 2 by several."""
    known = [name.lower() for name in names if name.lower() in readable_fields()]
    if len(known) > 1 and not known_fields().isdisjoint(known):
        return 2
    return int(any(name in form.sufficient for name in known for form in formats().values()))


def only_format(record: Any, name: str) -> Fields:
    """Hide the fields of other formats, so that the row can be read as `name` alone."""
    fields, form = fields_of(record), formats()[name]
    relatives = (formats()[other] for other in form.relatives)
    form = next((other for other in relatives if any(map(fields.has, other.markers))), form)
    if not form.recognises(fields):
        needed = (form.markers or form.loose)[0]
        raise DataError(
            f"The type is set to {name}, which needs the field '{needed}', and the row has "
            f"{fields.names()}. Change the dataset's type, or remove it to have it recognised."
        )
    hide_rivals(fields, [form])
    return fields


def hide_rivals(fields: Fields, chosen: list[RowFormat]) -> None:
    """The user has chosen a format, so the others' fields are merely unused."""
    own = {name for form in chosen for name in (*form.markers, *form.fields, *form.loose)}
    rivals = [form for form in formats().values() if form.recognises(fields) and form not in chosen]
    for name in [name for form in rivals for name in (*form.markers, *form.fields)]:
        if name not in own:
            fields.hide(name)


def account_for(fields: Fields, messages: list[Message]) -> None:
    """Note each field of the row that was not read."""
    for name in fields.unread():
        if name in MEDIA:
            raise Unwanted(f"{no_media(fields.spelled[name])} Remove the row.", name)
        if effect := effect_of(name, fields, (message.content for message in messages)):
            fields.refuse(name, f"{effect}.")
            continue
        fields.notes.unused.append(fields.spelled[name])
        if name in known_fields() and not _repeats(name, fields.peek(name), messages):
            fields.notes.left_over.append(name)


def _repeats(name: str, value: Any, messages: list[Message]) -> bool:
    """Whether the field only says again what was read, as many published sets' columns do."""
    if name in ("text", "prompt") and isinstance(value, str):
        said = [message.content.strip() for message in messages if message.role != "system"]
        if all(text in value or all(map(value.__contains__, text.split("\n"))) for text in said):
            return True
    texts = [
        text
        for message in messages
        if message.role != "assistant" or name not in _OF_PROMPTS or not isinstance(value, str)
        for text in (message.content, message.typed_reasoning + message.content, message.reasoning)
    ]
    whole = "\0".join(texts)
    return all(
        isinstance(leaf, str) and leaf.strip() in whole for leaf in _leaves(structure_of(value))
    )


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ROLE_FIELDS]
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        yield value
