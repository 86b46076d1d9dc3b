"""Row formats that only preference data has: Anthropic's hh-rlhf and OpenAI's."""

import re
from typing import Any

from erniekit.data.formats.base import RowFormat, read_candidate
from erniekit.data.formats.conversation import Message, make_message
from erniekit.data.formats.detection import known_fields
from erniekit.data.formats.fields import Fields
from erniekit.data.formats.messages import read_messages
from erniekit.data.formats.tools import read_tools
from erniekit.data.formats.values import to_dict, to_list, to_text
from erniekit.errors import DataError

_SPEAKER = re.compile(r"\n\n(Human|Assistant):")


class Transcripts(RowFormat):
    """Anthropic's hh-rlhf, whose `chosen` and `rejected` are whole conversations as text.

    Its well-known copies are read too, in which `prompt` has the part that both have in common.
    """

    loose = ("chosen", "rejected")

    def recognises(self, fields: Fields) -> bool:
        if "chosen" not in fields:
            return False
        if all(_is_transcript(fields.peek(key)) for key in self.loose):
            return True
        prompt = fields.peek("prompt")
        return _is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:")

    def is_preference(self, fields: Fields) -> bool:
        return True

    def conversation(self, fields: Fields) -> list[Message]:
        raise DataError(
            "'chosen' and 'rejected' are not two answers to one prompt. Make both whole "
            "transcripts that differ in the last answer, or have both continue 'prompt'."
        )

    def candidates(self, fields: Fields) -> list[list[Message]]:
        start = "" if _is_transcript(fields.peek("chosen")) else fields["prompt"]
        return [_parse_transcript(start + to_text(fields.get(key), key)) for key in self.loose]


def _is_transcript(value: Any) -> bool:
    return (
        isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value
    )


def _parse_transcript(transcript: str) -> list[Message]:
    _, *pieces = _SPEAKER.split("\n\n" + transcript.lstrip())
    roles = {"Human": "user", "Assistant": "assistant"}
    return [
        make_message(roles[speaker], text.strip())
        for speaker, text in zip(pieces[::2], pieces[1::2])
    ]


class OpenAIPreference(RowFormat):
    """OpenAI's preference rows, whose `input` holds the messages and tools."""

    markers = ("preferred_output", "non_preferred_output")
    fields = ("input",)

    def is_preference(self, fields: Fields) -> bool:
        return True

    def candidates(self, fields: Fields) -> list[list[Message]]:
        for key in filter(fields.has, self.markers):
            fields[key] = to_list(fields[key], key)
        return [read_candidate(fields, key) for key in self.markers]

    def prompt(self, fields: Fields) -> list[Message]:
        request = _request(fields)
        if "messages" not in request:
            raise DataError("'input' has no 'messages'. Put the prompt there.")
        messages = read_messages(request, "messages")
        read_tools(request)
        request.check_unread(known_fields(), "'input'")
        return messages

    def tools(self, fields: Fields) -> list[dict[str, Any]]:
        return read_tools(_request(fields)) or read_tools(fields)


def _request(fields: Fields) -> Fields:
    """Return the row's `input`, which is shaped like a chat completion request."""
    return fields.inner(to_dict(fields.get("input"), "input"), "'input'")
