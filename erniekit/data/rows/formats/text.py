"""A plain document."""

from erniekit.data.rows.conversation import Document, Message, said
from erniekit.data.rows.fields import Fields, unknown_fields
from erniekit.data.rows.guessing import likely_columns
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import text_of
from erniekit.errors import DataError

NO_CONVERSATION = "This is plain text, not a conversation. Set stage: PT, or use TextReader."


class Text(RowFormat):
    markers = sufficient = ("text",)

    def prompt(self, fields: Fields) -> list[Message]:
        return []

    def unanswered(self, fields: Fields) -> list[Message]:
        """As a classifier's rows are, when they have no label yet."""
        return [said("user", text_of(fields["text"], "text"))]

    def conversation(self, fields: Fields) -> list[Message]:
        # Another column may be the answer, which pre-training would leave out.
        if likely_columns(fields.plain_names()):
            raise unknown_fields(fields)
        raise DataError(NO_CONVERSATION)

    def document(self, fields: Fields) -> Document:
        return Document(text_of(fields["text"], "text"))
