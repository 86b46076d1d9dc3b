"""The base class of row formats, and readers for the fields that several formats have."""

import itertools
from typing import Any

from erniekit.data.formats.conversation import Document, Message, alternating, said
from erniekit.data.formats.fields import Fields, Unwanted
from erniekit.data.formats.messages import are_messages, holds_messages, read_messages
from erniekit.data.formats.tools import tools_of
from erniekit.data.formats.values import as_flag, list_of, structure_of, text_of
from erniekit.errors import DataError
from erniekit.utils.text import excerpt

# WAS-MODULE-DOC The kinds of field that several formats have.


#: The names of a prompt, and those of its answer.
PAIR_FIELDS = ("prompt", "question", "query"), ("completion", "answer", "response")
LABELS = ("label", "kto_tag")
#: Read where they hold a yes or no. Otherwise they are someone's measurements.
LOOSE_LABELS = ("weight", "loss")


def turns_of(value: Any, key: str) -> list[str]:
    return [text_of(turn, key) for turn in (value if isinstance(value, list) else [value])]


def answer_of(fields: Fields, key: str) -> list[Message]:
    if holds_messages(fields, key):
        return read_messages(fields, key)
    return [said("assistant", text_of(fields.get(key), key))]


def candidate_of(fields: Fields, key: str) -> list[Message]:
    messages = answer_of(fields, key)
    check_ends_in_one_answer(messages, f"'{key}'")
    return messages


def check_ends_in_one_answer(messages: list[Message], what: str) -> None:
    """Consecutive answers are one turn only in an agent's log, where some of them are calls."""
    ending = list(itertools.takewhile(lambda one: one.role == "assistant", reversed(messages)))
    count = sum(bool(one.trained and one.content.strip()) for one in ending)
    if count > 1 and not any(one.tool_calls for one in ending):
        raise DataError(f"{what} has {count} answers. Give one, and a row for each other pair.")


def history_of(fields: Fields) -> list[Message]:
    if "history" not in fields:
        return []
    exchanges = list_of(fields.structured("history"), "history")
    if are_messages(exchanges):
        return read_messages(fields, "history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges):
        raise DataError("'history' is not a list of pairs. Give [question, answer], oldest first.")
    return alternating(text_of(turn, "history") for exchange in exchanges for turn in exchange)


def labels_of(fields: Fields, answers: int) -> list[bool]:
    """For each answer, whether it is trained. A lone label speaks for all of them."""
    labels = [True] * answers
    for name in (*LABELS, *LOOSE_LABELS):
        if name not in fields or not fields.has(name):
            continue
        value = structure_of(fields.peek(name))
        flags = list(map(as_flag, value if isinstance(value, list) else [value] * answers))
        if None in flags and name in LOOSE_LABELS:
            continue
        if None in flags:
            problem = f"'{name}' is {excerpt(value)}. Give 1 for yes or 0 for no: is it trained?"
            raise Unwanted(problem, name)
        if len(flags) != answers:
            raise DataError(
                f"'{name}' has {len(flags)} items for {answers} answers. Give one each."
            )
        if name in LOOSE_LABELS and not all(flags):
            fields.notes.remarks.append(
                f"The row is not trained, since its '{fields.spelled[name]}' says no. If that "
                f"field means something else, give it no value in columns, as in columns={name}:"
            )
        fields.get(name)
        labels = [bool(label and flag) for label, flag in zip(labels, flags)]
    return labels


# WAS-MODULE-DOC What a row format is. Each has a file in formats/, and a line in registry.py.


class RowFormat:
    """Reads the fields of a row, by their lower-case names. Raises DataError for a faulty one.

    The system prompt, labels and template arguments are read for every format.
    """

    #: A row that has one of these fields has this format.
    markers: tuple[str, ...] = ()
    #: The other fields that it reads. Left over in any row, these and the markers are a fault.
    fields: tuple[str, ...] = ()
    #: Fields that it reads, whose names are too common to be a fault in other rows.
    loose: tuple[str, ...] = ()
    #: Fields that make a whole row by themselves, and so a table's header.
    sufficient: tuple[str, ...] = ()
    #: Formats whose rows a dataset of this type may have too.
    relatives: tuple[str, ...] = ()

    def recognises(self, fields: Fields) -> bool:
        return not fields.keys().isdisjoint(self.markers)

    def prompt(self, fields: Fields) -> list[Message]:
        """The messages that `chosen` and `rejected` answer, in a preference row."""
        return self.conversation(fields)

    def unanswered(self, fields: Fields) -> list[Message]:
        """The messages of a row that is to be predicted, and has no last answer."""
        return self.prompt(fields)

    def conversation(self, fields: Fields) -> list[Message]:
        """All messages, with the answers."""
        raise NotImplementedError

    def tools(self, fields: Fields) -> list[dict[str, Any]]:
        return tools_of(fields)

    def document(self, fields: Fields) -> Document:
        """The row as text without a template."""
        raise DataError("This is a conversation, not one text. Set stage: SFT, or use SFTReader.")

    def is_preference(self, fields: Fields) -> bool:
        """Whether the row ranks two answers in this format's own way."""
        return False

    def candidates(self, fields: Fields) -> list[list[Message]]:
        """For such a row, the better answer and the worse."""
        raise NotImplementedError
