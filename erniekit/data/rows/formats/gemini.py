"""Gemini's `contents`. Its `parts` and `systemInstruction` are understood in every format."""

from erniekit.data.rows.conversation import Message
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.messages import are_messages, read_messages
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import structure_of


class Gemini(RowFormat):
    loose = ("contents",)

    def recognises(self, fields: Fields) -> bool:
        return are_messages(structure_of(fields.peek("contents")))

    def conversation(self, fields: Fields) -> list[Message]:
        return read_messages(fields, "contents")
