"""A list of messages, as OpenAI, Anthropic, Bedrock and ms-swift have it."""

from erniekit.data.rows.conversation import Message
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.messages import read_messages
from erniekit.data.rows.row_format import RowFormat


class Messages(RowFormat):
    markers = sufficient = ("messages",)

    def conversation(self, fields: Fields) -> list[Message]:
        return read_messages(fields, self.markers[0])
