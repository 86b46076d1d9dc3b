"""OpenAI's preference rows, whose `input` holds the messages and tools."""

from typing import Any

from erniekit.data.rows.calls import tools_of
from erniekit.data.rows.common import candidate_of
from erniekit.data.rows.conversation import Message
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.messages import read_messages
from erniekit.data.rows.recognition import known_fields
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import list_of, object_of
from erniekit.errors import DataError


class OpenAIPreference(RowFormat):
    markers = ("preferred_output", "non_preferred_output")
    fields = ("input",)

    def is_preference(self, fields: Fields) -> bool:
        return True

    def candidates(self, fields: Fields) -> list[list[Message]]:
        for key in filter(fields.has, self.markers):
            fields[key] = list_of(fields[key], key)
        return [candidate_of(fields, key) for key in self.markers]

    def prompt(self, fields: Fields) -> list[Message]:
        request = _request(fields)
        if "messages" not in request:
            raise DataError("'input' has no 'messages'. Put the prompt there.")
        messages = read_messages(request, "messages")
        tools_of(request)
        request.settle(known_fields(), "'input'")
        return messages

    def tools(self, fields: Fields) -> list[dict[str, Any]]:
        return tools_of(_request(fields)) or tools_of(fields)


def _request(fields: Fields) -> Fields:
    return fields.inner(object_of(fields.get("input"), "input"), "'input'")
