"""Alpaca's `instruction`, `input` and `output`, which Dolly calls `context` and `response`."""

from erniekit.data.rows.common import history_of
from erniekit.data.rows.conversation import Message, said
from erniekit.data.rows.fields import Fields, unknown_fields
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import text_of

_ANSWERS = ("output", "response")


class Alpaca(RowFormat):
    markers = ("instruction", "output")
    fields = ("input", "context", "response", "history")

    def prompt(self, fields: Fields) -> list[Message]:
        keys = ("instruction", fields.name_among(("input", "context")) or "input")
        parts = (text_of(fields.get(key, ""), key) for key in keys)
        question = "\n".join(part for part in parts if part.strip())
        return [*history_of(fields), said("user", question)]

    def conversation(self, fields: Fields) -> list[Message]:
        answer = fields.name_among(_ANSWERS)
        if answer is None or fields.keys().isdisjoint(("instruction", "input")):
            raise unknown_fields(fields)
        return [*self.prompt(fields), said("assistant", text_of(fields[answer], answer))]
