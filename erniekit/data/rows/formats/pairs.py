"""A prompt and its completion, under their usual names. In xlam, the completion is tool calls."""

from dataclasses import replace
from typing import Any

from erniekit.data.rows.calls import listed_calls, read_call, tools_of, with_json_schema
from erniekit.data.rows.common import PAIR_FIELDS, answer_of, history_of
from erniekit.data.rows.conversation import Document, Message, said
from erniekit.data.rows.fields import Fields, unknown_fields
from erniekit.data.rows.messages import holds_messages, read_messages
from erniekit.data.rows.row_format import RowFormat
from erniekit.data.rows.values import structure_of, text_of
from erniekit.errors import DataError

_PAIRS = (
    ("prompt", "completion"),
    ("question", "answer"),
    ("query", "response"),
    ("prompt", "response"),
)
_PROMPTS, _COMPLETIONS = PAIR_FIELDS


class Pairs(RowFormat):
    markers = _PROMPTS
    fields = (*_COMPLETIONS, "history")
    loose = ("answers",)

    def prompt(self, fields: Fields) -> list[Message]:
        return _prompt(fields, fields.name_among(_PROMPTS) or "prompt")

    def conversation(self, fields: Fields) -> list[Message]:
        prompt, completion = _keys(fields)
        if calls := _calls(fields):
            read = tuple(read_call(call, fields) for call in calls)
            return [*_prompt(fields, prompt), Message("assistant", "", True, tool_calls=read)]
        return _prompt(fields, prompt) + answer_of(fields, completion)

    def tools(self, fields: Fields) -> list[dict[str, Any]]:
        tools = tools_of(fields)
        return list(map(with_json_schema, tools)) if tools and _calls(fields) else tools

    def document(self, fields: Fields) -> Document:
        prompt, completion = _keys(fields)
        return Document(text_of(fields[completion], completion), text_of(fields[prompt], prompt))


def _keys(fields: Fields) -> tuple[str, str]:
    for prompt, completion in _PAIRS:
        if fields.has(prompt) and fields.has(completion):
            return prompt, completion
    first, last = fields.name_among(_PROMPTS), fields.name_among(_COMPLETIONS)
    if first and (last or ("answers" in fields and "tools" in fields)):
        return first, last or "answers"
    raise unknown_fields(fields)


def _calls(fields: Fields) -> list[Any]:
    key = fields.name_among((*_COMPLETIONS, "answers"))
    if key is None or not (tools := tools_of(fields)):
        return []
    if calls := listed_calls(fields.peek(key), tools):
        fields.get(key)  # Only then has it been read.
    if key == "answers" and not calls and isinstance(structure_of(fields[key]), list):
        raise DataError("'answers' is not a list of calls to the row's tools. Mend or remove it.")
    return calls


def _prompt(fields: Fields, key: str) -> list[Message]:
    if holds_messages(fields, key):  # TRL's form, which trains the completion alone.
        return [replace(message, trained=False) for message in read_messages(fields, key)]
    return [*history_of(fields), said("user", text_of(fields[key], key))]
