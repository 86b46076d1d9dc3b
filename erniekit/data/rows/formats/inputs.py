"""A lone `input` as the prompt, as in Firefly's single turns and Orca's preferences."""

from erniekit.data.rows.common import answer_of, history_of
from erniekit.data.rows.conversation import Message, said
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import text_of

_ANSWERS = ("target", "response", "answer", "completion")


class Inputs(RowFormat):
    loose = ("input", "target")

    def recognises(self, fields: Fields) -> bool:
        return "input" in fields and not fields.keys().isdisjoint((*_ANSWERS, "chosen"))

    def prompt(self, fields: Fields) -> list[Message]:
        return [*history_of(fields), said("user", text_of(fields["input"], "input"))]

    def conversation(self, fields: Fields) -> list[Message]:
        return self.prompt(fields) + answer_of(fields, fields.name_among(_ANSWERS) or "target")
