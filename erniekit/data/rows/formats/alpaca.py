"""Alpaca's `instruction`, `input` and `output`."""

from erniekit.data.rows.conversation import Message, said, text_of
from erniekit.data.rows.fields import Fields, history_of, unknown_fields
from erniekit.data.rows.row_format import RowFormat


class Alpaca(RowFormat):
    markers = ("instruction", "output")
    fields = ("input", "history")

    def prompt(self, fields: Fields) -> list[Message]:
        parts = (text_of(fields.get(key, ""), key) for key in ("instruction", "input"))
        question = "\n".join(part for part in parts if part.strip())
        return [*history_of(fields), said("user", question)]

    def conversation(self, fields: Fields) -> list[Message]:
        if "output" not in fields or fields.keys().isdisjoint(("instruction", "input")):
            raise unknown_fields(fields)
        return [*self.prompt(fields), said("assistant", text_of(fields["output"], "output"))]
