"""OpenAI's list of messages."""

from erniekit.data.rows.conversation import Message, read_messages
from erniekit.data.rows.fields import Fields, labels_of
from erniekit.data.rows.row_format import RowFormat


class Messages(RowFormat):
    markers = sufficient = ("messages",)
    fields = ("label",)

    def prompt(self, fields: Fields) -> list[Message]:
        [key] = self.markers
        return read_messages(fields[key], key)

    def conversation(self, fields: Fields) -> list[Message]:
        messages = self.prompt(fields)
        if "label" in fields:
            answers = [message for message in messages if message.role == "assistant"]
            for answer, trained in zip(answers, labels_of(fields, len(answers))):
                answer.trained &= trained
        return messages
