"""A plain document."""

from erniekit.data.rows.conversation import Document, Message
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import text_of
from erniekit.errors import DataError

NO_CONVERSATION = "This is plain text, not a conversation. Set stage: PT, or use TextReader."


class Text(RowFormat):
    markers = sufficient = ("text",)

    def prompt(self, fields: Fields) -> list[Message]:
        return []

    def unanswered(self, fields: Fields) -> list[Message]:
        return self.conversation(fields)

    def conversation(self, fields: Fields) -> list[Message]:
        raise DataError(NO_CONVERSATION)

    def document(self, fields: Fields) -> Document:
        return Document(text_of(fields["text"], "text"))
