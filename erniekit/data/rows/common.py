"""The kinds of field that several formats have."""

import itertools
from typing import Any

from erniekit.data.rows.conversation import Message, alternating, said
from erniekit.data.rows.fields import Fields, Unwanted
from erniekit.data.rows.messages import are_messages, holds_messages, read_messages
from erniekit.data.rows.values import as_flag, list_of, structure_of, text_of
from erniekit.errors import DataError
from erniekit.messages import excerpt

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
