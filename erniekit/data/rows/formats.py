"""Row formats: which fields a record has, and the conversation that they mean."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from erniekit.data.files.record import parse_json
from erniekit.data.rows.conversation import (
    Conversation,
    Document,
    Message,
    Preference,
    flag_of,
    list_of,
    read_messages,
    read_tools,
    said,
    text_of,
)
from erniekit.errors import DataError
from erniekit.messages import did_you_mean, excerpt, some_of

Fields = dict[str, Any]

_PAIRS = (
    ("prompt", "completion"),
    ("question", "answer"),
    ("query", "response"),
    ("prompt", "response"),
)
#: Format -> the fields of which a row has one. Tried in this order.
_MARKERS = {
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "erniekit": ("src", "tgt"),
    "alpaca": ("instruction", "output"),
    "pairs": ("prompt", "question", "query"),
    "text": ("text",),
}
_CANDIDATES = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
KNOWN_FIELDS = frozenset(
    {"system", "tools", "label", "is_system", "input", "history", "sort"}.union(
        *_MARKERS.values(), *_PAIRS, *_CANDIDATES
    )
)


class UnknownFields(DataError):
    """A row whose fields make no known format."""


def fields_of(record: Any) -> Fields:
    """The record's fields by lower-case name. A bare list is a list of messages."""
    if isinstance(record, list):
        return {"messages": record}
    if not isinstance(record, dict):
        raise DataError(f"The row is {excerpt(record)}. Give an object with named fields.")
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def is_header(names: Iterable[str]) -> bool:
    """Whether a table row reads as the column names of a known format."""
    known = KNOWN_FIELDS.intersection(name.lower() for name in names)
    return len(known) > 1 or bool(known & {"messages", "conversations", "text", "tgt"})


def with_columns(record: Any, columns: Iterable[tuple[str, str]]) -> Fields:
    """Rename the user's columns to known fields. A file without them is left as it is."""
    fields = fields_of(record)
    found = {ours: theirs.lower() for ours, theirs in columns if theirs.lower() in fields}
    if not found:
        return fields
    # A mapped prompt must win over a column that happens to mark another format.
    marked = {marker for markers in _MARKERS.values() for marker in markers} & found.keys()
    rivals = {
        marker
        for name, markers in _MARKERS.items()
        if marked and not marked & set(markers)
        for marker in markers
    }
    kept = {k: v for k, v in fields.items() if k not in rivals and k not in found.values()}
    return kept | {ours: fields[theirs] for ours, theirs in found.items()}


def check_columns(record: Any, columns: Iterable[tuple[str, str]]) -> None:
    """Raise if the row lacks a column that the user mapped."""
    fields = fields_of(record)
    for _, theirs in columns:
        if theirs.lower() not in fields:
            hint = did_you_mean(theirs, fields) or " Map one of those."
            raise DataError(f"columns names {theirs!r}, and the row has {_names(fields)}.{hint}")


def only_format(record: Any, name: str) -> Fields:
    """Hide the fields that mark other formats, so that the row can be read as `name` alone."""
    fields = fields_of(record)
    if not any(marker in fields for marker in _MARKERS[name]):
        raise DataError(
            f"The type is set to {name}, which needs the field '{_MARKERS[name][0]}', and the row "
            f"has {_names(fields)}. Change the dataset's type, or remove it to have it recognised."
        )
    others = {marker for other in _MARKERS if other != name for marker in _MARKERS[other]}
    return {key: value for key, value in fields.items() if key not in others}


def parse_conversation(record: Any) -> Conversation:
    fields = fields_of(record)
    name = _recognise(fields)
    if "sort" in fields or any(chosen in fields for chosen, _ in _CANDIDATES):
        raise DataError("This is a preference row. Set stage: DPO, or use DPOReader.")
    if name == "text" or (name == "erniekit" and "src" not in fields):
        raise DataError("This is plain text, not a conversation. Set stage: PT, or use TextReader.")
    messages = _READERS[name](fields, True)
    if name in ("messages", "sharegpt") and "label" in fields:
        answers = [message for message in messages if message.role == "assistant"]
        for answer, trained in zip(answers, _labels(fields, len(answers))):
            answer.trained &= trained
    return _conversation(fields, messages)


def parse_preference(record: Any) -> Preference:
    fields = fields_of(record)
    keys = next((pair for pair in _CANDIDATES if pair[0] in fields), None)
    if "src" in fields and "response" in fields:
        prompt, candidates = _erniekit(fields, False), _ranked_responses(fields)
    elif keys:
        candidates = [_candidate(fields.get(key), key) for key in keys]
        has_prompt = any(marker in fields for name in _READERS for marker in _MARKERS[name])
        prompt = _READERS[_recognise(fields)](fields, False) if has_prompt else []
        # Some sets repeat the prompt in both candidates, and some give it nowhere else.
        if all(side and side[0].role != "assistant" for side in candidates):
            common = 0
            while common < min(map(len, candidates)) - 1:
                if candidates[0][common] != candidates[1][common]:
                    break
                common += 1
            prompt, candidates = candidates[0][:common], [side[common:] for side in candidates]
    else:
        raise UnknownFields(
            f"A preference row needs 'chosen' and 'rejected', or 'src', 'response' and 'sort'; "
            f"this one has {_names(fields)}. Map other names with columns, or set stage: SFT."
        )
    if not prompt or any(not side or side[0].role != "assistant" for side in candidates):
        raise DataError("The two candidates do not answer one prompt. Give both the same prompt.")
    if candidates[0] == candidates[1]:
        raise DataError("Both candidates are the same, so neither is preferred. Remove the row.")
    context = [replace(message, trained=False) for message in prompt]
    return Preference(*(_conversation(fields, context + side) for side in candidates))


def parse_document(record: Any) -> Document:
    fields = {"text": record} if isinstance(record, str) else fields_of(record)
    name = "text" if "text" in fields else _recognise(fields)
    if name == "pairs":
        prompt, completion = _pair_keys(fields, True)
        document = Document(
            text_of(fields[completion], completion), text_of(fields[prompt], prompt)
        )
    elif name == "text":
        document = Document(text_of(fields["text"], "text"))
    elif name == "erniekit" and "src" not in fields and len(texts := _turns(fields, "tgt")) == 1:
        document = Document(texts[0])
    elif name == "erniekit" and len(_turns(fields, "src")) == len(_turns(fields, "tgt")) == 1:
        document = Document(_turns(fields, "tgt")[0], _turns(fields, "src")[0])
    else:
        raise DataError("This is a conversation, not one text. Set stage: SFT, or use SFTReader.")
    if not document.text.strip():
        raise DataError("The text is empty. Fill it in or remove the row.")
    return document


def _recognise(fields: Fields) -> str:
    for name, markers in _MARKERS.items():
        if not fields.keys().isdisjoint(markers):
            return name
    raise _unknown_fields(fields)


def _unknown_fields(fields: Fields) -> DataError:
    return UnknownFields(
        f"The row has {_names(fields)}, which is no known format. Name the fields prompt and "
        "completion, or map yours, as in columns=prompt:Message,completion:Reply."
    )


def _names(fields: Fields) -> str:
    return some_of(excerpt(name, 30) for name in fields) or "no fields"


def _conversation(fields: Fields, messages: list[Message]) -> Conversation:
    system = text_of(fields.get("system", ""), "system")
    if system.strip():
        if not messages or messages[0].role != "system":
            messages = [Message("system", system), *messages]
        elif messages[0].content.strip() != system.strip():
            raise DataError("The row has two different system prompts. Keep one.")
    return Conversation(messages, read_tools(fields["tools"]) if "tools" in fields else [])


def _alternating(turns: Iterable[str], first: str = "user") -> list[Message]:
    roles = ("user", "assistant") if first == "user" else ("assistant", "user")
    return [said(roles[number % 2], turn) for number, turn in enumerate(turns)]


def _turns(fields: Fields, key: str) -> list[str]:
    value = fields.get(key, [])
    return [text_of(turn, key) for turn in (value if isinstance(value, list) else [value])]


def _labels(fields: Fields, answers: int) -> list[bool]:
    value = fields.get("label", "")
    if value == "":
        return [True] * answers
    if isinstance(value, str) and value.startswith("["):
        value = parse_json(value, "'label'")
    labels = [flag_of(item, "label") for item in (value if isinstance(value, list) else [value])]
    if len(labels) != answers:
        raise DataError(f"'label' has {len(labels)} items for {answers} answers. Give one each.")
    return labels


def _erniekit(fields: Fields, answered: bool) -> list[Message]:
    questions, answers = ([turn.strip() for turn in _turns(fields, key)] for key in ("src", "tgt"))
    if len(questions) != len(answers) + (not answered):
        rule = "equally many" if answered else "'src' one more"
        raise DataError(f"'src' has {len(questions)} turns and 'tgt' {len(answers)}. Give {rule}.")
    messages = []
    labels = _labels(fields, len(answers)) if answered else [False] * len(answers)
    for question, answer, trained in zip(questions, answers, labels):
        messages += [said("user", question), said("assistant", answer, trained)]
    if not answered:
        messages.append(said("user", questions[-1]))
    if messages and flag_of(fields.get("is_system") or 0, "is_system"):
        messages[:2] = [Message("system", questions[0])]
    return messages


def _ranked_responses(fields: Fields) -> list[list[Message]]:
    responses, ranks = (list_of(fields.get(key), key) for key in ("response", "sort"))
    if len(responses) != 2 or len(ranks) != 2 or not all(isinstance(r, int | float) for r in ranks):
        raise DataError("'response' needs two candidates, and 'sort' a number for each.")
    if ranks[0] == ranks[1]:
        raise DataError("'sort' ranks both candidates the same. Give the better a higher number.")
    sides = []
    for response in responses if ranks[0] > ranks[1] else reversed(responses):
        turns = [turn.strip() for turn in _turns({"response": response}, "response")]
        if len(turns) % 2 == 0:
            raise DataError("A candidate has an even number of turns. End it with an answer.")
        sides.append(_alternating(turns, first="assistant"))
    return sides


def _candidate(value: Any, key: str) -> list[Message]:
    if isinstance(value, list | dict):
        return read_messages(value if isinstance(value, list) else [value], key)
    return [said("assistant", text_of(value, key))]


def _history(fields: Fields) -> list[Message]:
    exchanges = list_of(fields.get("history"), "history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges):
        raise DataError("'history' is not a list of pairs. Give [question, answer], oldest first.")
    return _alternating(text_of(turn, "history") for exchange in exchanges for turn in exchange)


def _alpaca(fields: Fields, answered: bool) -> list[Message]:
    parts = (text_of(fields.get(key, ""), key) for key in ("instruction", "input"))
    turns = ["\n".join(part for part in parts if part.strip())]
    if answered:
        if "output" not in fields or fields.keys().isdisjoint(("instruction", "input")):
            raise _unknown_fields(fields)
        turns.append(text_of(fields["output"], "output"))
    return _history(fields) + _alternating(turns)


def _pair_keys(fields: Fields, answered: bool) -> tuple[str, str]:
    for prompt, completion in _PAIRS:
        if prompt in fields and (completion in fields or not answered):
            return prompt, completion
    raise _unknown_fields(fields)


def _pairs(fields: Fields, answered: bool) -> list[Message]:
    prompt, completion = _pair_keys(fields, answered)
    if isinstance(fields[prompt], list):  # TRL's form, which trains the completion alone.
        messages = [replace(m, trained=False) for m in read_messages(fields[prompt], prompt)]
    else:
        messages = [*_history(fields), said("user", text_of(fields[prompt], prompt))]
    return messages + _candidate(fields[completion], completion) if answered else messages


#: Format -> a function from the fields, and whether they include the last answer, to messages.
_READERS: dict[str, Callable[[Fields, bool], list[Message]]] = {
    "messages": lambda fields, _: read_messages(fields["messages"], "messages"),
    "sharegpt": lambda fields, _: read_messages(fields["conversations"], "conversations"),
    "erniekit": _erniekit,
    "alpaca": _alpaca,
    "pairs": _pairs,
}
