"""The base class of row formats, and readers for the fields that several formats have."""

import itertools
from typing import Any

from erniekit.data.formats.conversation import Document, Message, alternating, make_message
from erniekit.data.formats.fields import Fields, UnwantedField
from erniekit.data.formats.messages import are_messages, holds_messages, read_messages
from erniekit.data.formats.tools import read_tools
from erniekit.data.formats.values import as_flag, decode_json_cell, to_list, to_text
from erniekit.errors import DataError
from erniekit.utils.text import excerpt

#: The field names for a prompt, and those for its answer.
PAIR_FIELDS = ("prompt", "question", "query"), ("completion", "answer", "response")
LABELS = ("label", "kto_tag")
#: Labels only if they hold a yes or no. Otherwise they are taken for the user's metadata.
LOOSE_LABELS = ("weight", "loss")


def to_texts(value: Any, key: str) -> list[str]:
    """Convert a text, or a list of texts, to a list of texts."""
    return [to_text(turn, key) for turn in (value if isinstance(value, list) else [value])]


def read_answer(fields: Fields, key: str) -> list[Message]:
    """Read a field that holds an answer, as text or as messages."""
    if holds_messages(fields, key):
        return read_messages(fields, key)
    return [make_message("assistant", to_text(fields.get(key), key))]


def read_candidate(fields: Fields, key: str) -> list[Message]:
    """Read one side of a preference pair."""
    messages = read_answer(fields, key)
    check_ends_in_one_answer(messages, f"'{key}'")
    return messages


def check_ends_in_one_answer(messages: list[Message], what: str) -> None:
    """Refuse several answers in a row at the end, unless they are an agent's turn with calls."""
    ending = list(itertools.takewhile(lambda turn: turn.role == "assistant", reversed(messages)))
    count = sum(bool(turn.trained and turn.content.strip()) for turn in ending)
    if count > 1 and not any(turn.tool_calls for turn in ending):
        raise DataError(f"{what} has {count} answers. Give one, and a row for each other pair.")


def read_history(fields: Fields) -> list[Message]:
    """Read `history`, which is a list of messages or of [question, answer] pairs."""
    if "history" not in fields:
        return []
    exchanges = to_list(fields.structured("history"), "history")
    if are_messages(exchanges):
        return read_messages(fields, "history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges):
        raise DataError("'history' is not a list of pairs. Give [question, answer], oldest first.")
    return alternating(to_text(turn, "history") for exchange in exchanges for turn in exchange)


def read_labels(fields: Fields, answers: int) -> list[bool]:
    """Read, for each answer, whether it is trained. A single label applies to all of them."""
    labels = [True] * answers
    for name in (*LABELS, *LOOSE_LABELS):
        if name not in fields or not fields.has(name):
            continue
        value = decode_json_cell(fields.peek(name))
        flags = list(map(as_flag, value if isinstance(value, list) else [value] * answers))
        if None in flags and name in LOOSE_LABELS:
            continue
        if None in flags:
            problem = f"'{name}' is {excerpt(value)}. Give 1 for yes or 0 for no: is it trained?"
            raise UnwantedField(problem, name)
        if len(flags) != answers:
            raise DataError(
                f"'{name}' has {len(flags)} items for {answers} answers. Give one each."
            )
        if name in LOOSE_LABELS and not all(flags):
            fields.notes.remarks.append(
                f"The row is not trained, since its '{fields.spelled[name]}' says no. If that "
                f"field means something else, give it no value in columns, as in columns={name}:"
            )
        fields.mark_read(name)
        labels = [bool(label and flag) for label, flag in zip(labels, flags)]
    return labels


class RowFormat:
    """Base class of row formats. Each is registered in `registry.ROW_FORMATS`.

    A format reads a row's fields by their lower-case names, and raises DataError for a faulty row.
    The system prompt, labels and template arguments are read for every format, in parsers.py.
    """

    #: A row that has one of these fields has this format.
    markers: tuple[str, ...] = ()
    #: The other fields that it reads. A row that leaves one of these or a marker unread is faulty.
    fields: tuple[str, ...] = ()
    #: Fields that it reads, whose names are too common to make rows of other formats faulty.
    loose: tuple[str, ...] = ()
    #: Fields that make a whole row by themselves, so that one alone marks a table's header.
    sufficient: tuple[str, ...] = ()
    #: Other formats that are accepted too where `train_dataset_type` names this one.
    relatives: tuple[str, ...] = ()

    def recognises(self, fields: Fields) -> bool:
        return not fields.keys().isdisjoint(self.markers)

    def prompt(self, fields: Fields) -> list[Message]:
        """Read the messages that `chosen` and `rejected` answer, in a preference row."""
        return self.conversation(fields)

    def unanswered(self, fields: Fields) -> list[Message]:
        """Read the messages of a row for prediction, which has no last answer."""
        return self.prompt(fields)

    def conversation(self, fields: Fields) -> list[Message]:
        """Read all messages, including the answers."""
        raise NotImplementedError

    def tools(self, fields: Fields) -> list[dict[str, Any]]:
        return read_tools(fields)

    def document(self, fields: Fields) -> Document:
        """Read the row as plain text, to be trained without a chat template."""
        raise DataError("This is a conversation, not one text. Set stage: SFT, or use SFTReader.")

    def is_preference(self, fields: Fields) -> bool:
        """Whether the row ranks two answers in a way that is specific to this format."""
        return False

    def candidates(self, fields: Fields) -> list[list[Message]]:
        """Read the chosen and the rejected answer of a row for which `is_preference` holds."""
        raise NotImplementedError
