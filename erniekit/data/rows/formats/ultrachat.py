"""UltraChat's `data`: texts that take turns, beginning with the user's."""

from erniekit.data.rows.conversation import Message, alternating
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import structure_of


class UltraChat(RowFormat):
    loose = ("data",)

    def recognises(self, fields: Fields) -> bool:
        turns = structure_of(fields.peek("data"))
        return isinstance(turns, list) and bool(turns) and all(isinstance(t, str) for t in turns)

    def conversation(self, fields: Fields) -> list[Message]:
        return alternating(structure_of(fields["data"]))
