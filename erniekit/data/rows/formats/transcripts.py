"""Anthropic's hh-rlhf: `chosen` and `rejected` are whole talks, written out as text."""

import re
from typing import Any

from erniekit.data.rows.conversation import Message, said
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import text_of
from erniekit.errors import DataError

_SPEAKER = re.compile(r"\n\n(Human|Assistant):")


class Transcripts(RowFormat):
    """Also its well-known copies, in which `prompt` has the part that both have in common."""

    loose = ("chosen", "rejected")

    def recognises(self, fields: Fields) -> bool:
        if "chosen" not in fields:
            return False
        return all(_is_talk(fields.peek(key)) for key in self.loose) or _is_open(fields)

    def is_preference(self, fields: Fields) -> bool:
        return True

    def conversation(self, fields: Fields) -> list[Message]:
        raise DataError(
            "'chosen' and 'rejected' are not two answers to one talk. Make both whole transcripts "
            "that differ in the last answer, or have both continue 'prompt'."
        )

    def candidates(self, fields: Fields) -> list[list[Message]]:
        start = "" if _is_talk(fields.peek("chosen")) else fields["prompt"]
        return [_messages(start + text_of(fields.get(key), key)) for key in self.loose]


def _is_talk(value: Any) -> bool:
    return (
        isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value
    )


def _is_open(fields: Fields) -> bool:
    prompt = fields.peek("prompt")
    return _is_talk(prompt) and prompt.rstrip().endswith("\n\nAssistant:")


def _messages(talk: str) -> list[Message]:
    _, *pieces = _SPEAKER.split("\n\n" + talk.lstrip())
    roles = {"Human": "user", "Assistant": "assistant"}
    return [said(roles[who], text.strip()) for who, text in zip(pieces[::2], pieces[1::2])]
