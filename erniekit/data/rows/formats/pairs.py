"""A prompt and its completion, under their usual names."""

from dataclasses import replace

from erniekit.data.rows.conversation import Document, Message, read_messages, said, text_of
from erniekit.data.rows.fields import Fields, answer_of, history_of, unknown_fields
from erniekit.data.rows.row_format import RowFormat

_PAIRS = (
    ("prompt", "completion"),
    ("question", "answer"),
    ("query", "response"),
    ("prompt", "response"),
)


class Pairs(RowFormat):
    markers = ("prompt", "question", "query")
    fields = ("completion", "answer", "response", "history")

    def prompt(self, fields: Fields) -> list[Message]:
        return _prompt(fields, next(key for key in self.markers if key in fields))

    def conversation(self, fields: Fields) -> list[Message]:
        prompt, completion = _keys(fields)
        return _prompt(fields, prompt) + answer_of(fields[completion], completion)

    def document(self, fields: Fields) -> Document:
        prompt, completion = _keys(fields)
        return Document(text_of(fields[completion], completion), text_of(fields[prompt], prompt))


def _keys(fields: Fields) -> tuple[str, str]:
    for prompt, completion in _PAIRS:
        if prompt in fields and completion in fields:
            return prompt, completion
    raise unknown_fields(fields)


def _prompt(fields: Fields, key: str) -> list[Message]:
    if isinstance(fields[key], list):  # TRL's form, which trains the completion alone.
        return [replace(message, trained=False) for message in read_messages(fields[key], key)]
    return [*history_of(fields), said("user", text_of(fields[key], key))]
