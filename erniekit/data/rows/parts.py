"""A message's content where it is a list of parts: text, pictures, reasoning, calls and replies."""

import json
from dataclasses import dataclass, field
from typing import Any

from erniekit.data.rows.calls import call_of, read_call
from erniekit.data.rows.conversation import Message
from erniekit.data.rows.fields import MEDIA, Fields, why_not_read
from erniekit.data.rows.pictures import PICTURE_PARTS, read_picture_part
from erniekit.data.rows.unsupported import is_harmless
from erniekit.data.rows.values import as_flag, text_of
from erniekit.errors import DataError
from erniekit.messages import excerpt

#: Whether something is trained. They stand beside a message's content.
FLAGS = (
    *("weight", "loss_weight", "loss_mask", "step_loss_mask", "train", "training", "trainable"),
    *("loss", "loss_scale", "label"),
)
#: OpenAI, ms-swift and ERNIEKit read these only in answers.
_OF_ANSWERS_ALONE = ("weight", "loss", "loss_scale", "label")

_TEXTS = ("text", "input_text", "output_text", "refusal")
_THOUGHTS = ("reasoning", "thinking", "reasoningcontent")
_CALLS = ("tool_call", "tool_use", "function_call", "functioncall", "tooluse")
_REPLIES = ("tool_result", "function_response", "functionresponse", "toolresult")
_KINDS = (*_TEXTS, *_THOUGHTS, *_CALLS, *_REPLIES)
_KNOWN = frozenset((*_KINDS, *FLAGS, "value", "content"))
#: A tool's record with any other key is no part of a message, whatever its `type`.
_OF_PARTS = MEDIA.union(("text", "value", "url", "path", "source", "data", "detail"))


@dataclass
class Parts:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    replies: list[Message] = field(default_factory=list)


def read_parts(given: list[Any], parent: Fields, *, of_an_answer: bool = False) -> Parts:
    parts = Parts()
    for raw in given:
        part = parent.inner(raw if isinstance(raw, dict) else {"text": raw}, "A part")
        if of_an_answer:
            # A part cannot be left out of the loss alone, so only a yes is read.
            for flag in FLAGS:
                if as_flag(part.peek(flag)):
                    part.get(flag)
        else:
            read_flags_of_a_prompt(part)
        _read_part(part, parts)
    return parts


def read_flags_of_a_prompt(fields: Fields) -> None:
    """Only answers are trained here, and some tools train any message that asks for it."""
    for name in filter(fields.has, (*FLAGS, "masked")):
        flag = as_flag(fields.peek(name))
        if flag is None:
            continue
        if flag == (name == "masked") or name in _OF_ANSWERS_ALONE:
            fields.get(name)
        else:
            fields.refuse(name, "asks to train a message that is no answer, which is never done.")


def plain_text(value: Any, name: str, parent: Fields) -> str:
    """Text that may be given as parts, or as a message of parts, as system prompts are."""
    if isinstance(value, dict):
        inner = parent.inner(value, name)
        inner.get("role"), inner.get("type")
        text = plain_text(inner.first(("parts", "content", "text")), name, inner)
        inner.settle(_KNOWN, f"'{name}'")
        return text
    if not isinstance(value, list):
        return text_of(value, name)
    parts = read_parts(value, parent)
    if parts.thoughts or parts.calls or parts.replies:
        raise DataError(f"'{name}' has parts that are not text. Give text.")
    return "".join(parts.texts)


def reply_text(value: Any, parent: Fields) -> str:
    """What a tool returned: text, parts of text, or any JSON value."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        if all(map(_is_a_text_part, value)) or any(map(_is_a_media_part, value)):
            return plain_text(value, "content", parent)
        if len(value) == 1 and [*value[0]] == ["json"]:
            value = value[0]["json"]
    return json.dumps(value, ensure_ascii=False, default=_refuse)


def _is_a_text_part(item: dict[str, Any]) -> bool:
    if {key for key, value in item.items() if value is not None} == {"text"}:
        return True
    keys = _telling_keys(item)
    return item.get("type") in _TEXTS and keys <= _OF_PARTS and bool({"text", "value"} & keys)


def _is_a_media_part(item: dict[str, Any]) -> bool:
    """A record that only describes a video, by its title for example, is not one."""
    keys = _telling_keys(item)
    if item.get("type") is None:  # Bedrock names the kind in the part's only key.
        inner = item[next(iter(keys))] if len(keys) == 1 and keys <= MEDIA else None
        return isinstance(inner, dict) and "source" in inner
    kind = str(item["type"])
    if kind.removeprefix("input_") not in MEDIA:
        return False
    holds_the_medium = bool({"data", kind} & keys) or isinstance(item.get("source"), dict)
    return holds_the_medium or (bool(keys) and keys <= _OF_PARTS)


def _telling_keys(item: dict[str, Any]) -> set[str]:
    """Without bookkeeping, and without the nulls that a table adds for other objects' keys."""
    return {
        key
        for key, value in item.items()
        if value is not None and not is_harmless(str(key).lower(), value)
    }


def _refuse(value: Any) -> str:
    return text_of(value, "content")


def _read_part(part: Fields, parts: Parts) -> None:
    # Gemini and Bedrock give no type: the name of the part's field is that.
    kind = str(part.get("type") or part.name_among((*_KINDS, "value")) or next(iter(part), "text"))
    kind = "text" if kind == "value" else kind.lower()
    if kind in PICTURE_PARTS and part.notes.pictures is not None:
        parts.texts.append(read_picture_part(part, kind))
        return part.settle(_KNOWN, "a picture's part")
    if kind not in _KINDS:
        raise DataError(
            f"It has a part of type {excerpt(kind)}. {why_not_read(kind)} Remove the row."
        )
    value = part.first(("text", "value", kind))
    if kind in _CALLS:
        parts.calls.append(call_of(part) if value is None else read_call(value, part))
        if value is None:
            return
    elif kind in _REPLIES:
        reply = part if value is None else part.inner(value, "A tool's reply")
        parts.replies.append(_read_reply(reply))
        if reply is not part:
            reply.settle(_KNOWN, "a tool's reply")
    elif kind in _THOUGHTS or as_flag(part.get("thought")):
        if isinstance(value, dict):
            value = value.get("reasoningText", value)
        parts.thoughts.append(plain_text(value, kind, part))
    else:
        parts.texts.append(text_of(value, "text"))
    part.settle(_KNOWN, "a part")


def _read_reply(reply: Fields) -> Message:
    labels = {
        "name": reply.get("name"),
        "tool_call_id": reply.first(("tool_use_id", "tooluseid", "tool_call_id", "id")),
    }
    content = reply_text(reply.first(("content", "response", "output"), ""), reply)
    return Message("tool", content, labels={k: text_of(v, k) for k, v in labels.items() if v})
