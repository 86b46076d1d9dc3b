"""A record of any known format as a conversation, a preference or a document."""

from dataclasses import replace
from typing import Any

from erniekit.data.rows.conversation import (
    Conversation,
    Document,
    Message,
    Preference,
    read_tools,
    text_of,
)
from erniekit.data.rows.fields import (
    Fields,
    UnknownFields,
    answer_of,
    fields_of,
    names_of,
    unknown_fields,
)
from erniekit.data.rows.recognition import CANDIDATES, format_of, formats
from erniekit.data.rows.row_format import RowFormat
from erniekit.errors import DataError


def parse_conversation(record: Any) -> Conversation:
    fields = fields_of(record)
    form = _recognised(fields)
    if "sort" in fields or any(chosen in fields for chosen, _ in CANDIDATES):
        raise DataError("This is a preference row. Set stage: DPO, or use DPOReader.")
    return _conversation(fields, form.conversation(fields))


def parse_preference(record: Any) -> Preference:
    fields = fields_of(record)
    prompt, candidates = _prompt_and_candidates(fields)
    if not prompt or any(not side or side[0].role != "assistant" for side in candidates):
        raise DataError("The two candidates do not answer one prompt. Give both the same prompt.")
    if candidates[0] == candidates[1]:
        raise DataError("Both candidates are the same, so neither is preferred. Remove the row.")
    context = [replace(message, trained=False) for message in prompt]
    return Preference(*(_conversation(fields, context + side) for side in candidates))


def parse_document(record: Any) -> Document:
    fields = {"text": record} if isinstance(record, str) else fields_of(record)
    document = (formats()["text"] if "text" in fields else _recognised(fields)).document(fields)
    if not document.text.strip():
        raise DataError("The text is empty. Fill it in or remove the row.")
    return document


def _recognised(fields: Fields) -> RowFormat:
    if form := format_of(fields):
        return form
    raise unknown_fields(fields)


def _prompt_and_candidates(fields: Fields) -> tuple[list[Message], list[list[Message]]]:
    for form in formats().values():
        if candidates := form.candidates(fields):
            return form.prompt(fields), candidates
    keys = next((pair for pair in CANDIDATES if pair[0] in fields), None)
    if keys is None:
        raise UnknownFields(
            f"A preference row needs 'chosen' and 'rejected', or 'src', 'response' and 'sort'; "
            f"this one has {names_of(fields)}. Map other names with columns, or set stage: SFT."
        )
    candidates = [answer_of(fields.get(key), key) for key in keys]
    prompt = own.prompt(fields) if (own := format_of(fields)) else []
    # Some sets repeat the prompt in both candidates, and some give it nowhere else.
    if all(side and side[0].role != "assistant" for side in candidates):
        common = 0
        while common < min(map(len, candidates)) - 1:
            if candidates[0][common] != candidates[1][common]:
                break
            common += 1
        return candidates[0][:common], [side[common:] for side in candidates]
    return prompt, candidates


def _conversation(fields: Fields, messages: list[Message]) -> Conversation:
    system = text_of(fields.get("system", ""), "system")
    if system.strip():
        if not messages or messages[0].role != "system":
            messages = [Message("system", system), *messages]
        elif messages[0].content.strip() != system.strip():
            raise DataError("The row has two different system prompts. Keep one.")
    return Conversation(messages, read_tools(fields["tools"]) if "tools" in fields else [])
