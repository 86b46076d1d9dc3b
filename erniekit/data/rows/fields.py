"""A record's fields, and the kinds of field that several formats have."""

from collections.abc import Iterable
from typing import Any

from erniekit.data.files.record import parse_json
from erniekit.data.rows.conversation import Message, flag_of, list_of, read_messages, said, text_of
from erniekit.errors import DataError
from erniekit.messages import excerpt, some_of

Fields = dict[str, Any]


class UnknownFields(DataError):
    """A row whose fields make no known format."""


def fields_of(record: Any) -> Fields:
    """The record's fields by lower-case name. A bare list is a list of messages."""
    if isinstance(record, list):
        return {"messages": record}
    if not isinstance(record, dict):
        raise DataError(f"The row is {excerpt(record)}. Give an object with named fields.")
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def unknown_fields(fields: Fields) -> DataError:
    return UnknownFields(
        f"The row has {names_of(fields)}, which is no known format. Name the fields prompt and "
        "completion, or map yours, as in columns=prompt:Message,completion:Reply."
    )


def names_of(fields: Fields) -> str:
    return some_of(excerpt(name, 30) for name in fields) or "no fields"


def alternating(turns: Iterable[str], first: str = "user") -> list[Message]:
    roles = ("user", "assistant") if first == "user" else ("assistant", "user")
    return [said(roles[number % 2], turn) for number, turn in enumerate(turns)]


def turns_of(fields: Fields, key: str) -> list[str]:
    value = fields.get(key, [])
    return [text_of(turn, key) for turn in (value if isinstance(value, list) else [value])]


def labels_of(fields: Fields, answers: int) -> list[bool]:
    value = fields.get("label", "")
    if value == "":
        return [True] * answers
    if isinstance(value, str) and value.startswith("["):
        value = parse_json(value, "'label'")
    labels = [flag_of(item, "label") for item in (value if isinstance(value, list) else [value])]
    if len(labels) != answers:
        raise DataError(f"'label' has {len(labels)} items for {answers} answers. Give one each.")
    return labels


def answer_of(value: Any, key: str) -> list[Message]:
    if isinstance(value, list | dict):
        return read_messages(value if isinstance(value, list) else [value], key)
    return [said("assistant", text_of(value, key))]


def history_of(fields: Fields) -> list[Message]:
    exchanges = list_of(fields.get("history"), "history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges):
        raise DataError("'history' is not a list of pairs. Give [question, answer], oldest first.")
    return alternating(text_of(turn, "history") for exchange in exchanges for turn in exchange)
