"""Read a list of messages, whose content may be text or a list of parts, in any common spelling."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from erniekit.data.formats.conversation import Message, check_length, make_message, without_tags
from erniekit.data.formats.fields import MEDIA, Fields, why_not_read
from erniekit.data.formats.images import IMAGE_PARTS, read_image_part
from erniekit.data.formats.tools import TOOL_FIELDS, parse_call, read_call, tagged_calls
from erniekit.data.formats.unsupported import is_harmless
from erniekit.data.formats.values import as_flag, decode_json_cell, to_list, to_text
from erniekit.data.sources.records import parse_json
from erniekit.errors import DataError
from erniekit.utils.text import did_you_mean, excerpt

#: Keys beside a message's content that say whether it is trained.
FLAGS = (
    *("weight", "loss_weight", "loss_mask", "step_loss_mask", "train", "training", "trainable"),
    *("loss", "loss_scale", "label"),
)
#: OpenAI, ms-swift and ERNIEKit read these only in answers.
_ANSWER_ONLY_FLAGS = ("weight", "loss", "loss_scale", "label")

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking", "reasoningcontent")
_CALL_PARTS = ("tool_call", "tool_use", "function_call", "functioncall", "tooluse")
_REPLY_PARTS = ("tool_result", "function_response", "functionresponse", "toolresult")
_PART_KINDS = (*_TEXT_PARTS, *_REASONING_PARTS, *_CALL_PARTS, *_REPLY_PARTS)
_KNOWN_IN_PARTS = frozenset((*_PART_KINDS, *FLAGS, "value", "content"))
#: A tool's record with any other key is no part of a message, whatever its `type`.
_PART_KEYS = MEDIA.union(("text", "value", "url", "path", "source", "data", "detail"))

#: Roles whose content is a call.
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "ai", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response"), "tool"),
    "function_call_output": "tool",
}
_PLAIN_ROLES = {name: role for name, role in _ROLES.items() if name not in _CALL_ROLES}
ROLE_FIELDS = ("role", "from")
_CONTENT = ("content", "value", "parts", "text", "refusal", "output")
_REASONING = ("reasoning_content", "reasoning", "thinking", "thoughts")
_CALLS = ("tool_calls", "toolcalls", "function_calls", "function_call", "tool_call")
_MESSAGE_KEYS = frozenset((*ROLE_FIELDS, *_CONTENT, *_REASONING, *_CALLS, *TOOL_FIELDS, "mask"))
_SPANS = ("train_detail", "training_detail", "reasoning_training_detail")
_LIKE_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value)["']""")
_MESSAGES_REPR = re.compile(
    r"(?s)\[?\{(?=')(.*?, )?'(role|from)': '(system|user|human|assistant|gpt)'"
)


@dataclass
class Parts:
    """A message's content by kind: text (with image marks), reasoning, tool calls and replies."""

    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    replies: list[Message] = field(default_factory=list)


def read_parts(given: list[Any], parent: Fields, *, is_answer: bool = False) -> Parts:
    """Read content that is a list of parts."""
    parts = Parts()
    for raw in given:
        part = parent.inner(raw if isinstance(raw, dict) else {"text": raw}, "A part")
        if is_answer:
            # A part cannot be left out of the loss alone, so only a yes is read.
            for flag in FLAGS:
                if as_flag(part.peek(flag)):
                    part.mark_read(flag)
        else:
            _read_prompt_flags(part)
        _read_part(part, parts)
    return parts


def _read_prompt_flags(fields: Fields) -> None:
    """Refuse a flag that asks to train a prompt. Some tools obey it; we train only answers."""
    for name in filter(fields.has, (*FLAGS, "masked")):
        flag = as_flag(fields.peek(name))
        if flag is None:
            continue
        asks_to_train = not flag if name == "masked" else flag
        if not asks_to_train or name in _ANSWER_ONLY_FLAGS:
            fields.mark_read(name)
        else:
            fields.refuse(name, "asks to train a message that is no answer, which is never done.")


def plain_text(value: Any, name: str, parent: Fields) -> str:
    """Read text that may be given as parts, or as a message of parts, as system prompts are."""
    if isinstance(value, dict):
        inner = parent.inner(value, name)
        inner.mark_read("role", "type")
        text = plain_text(inner.first(("parts", "content", "text")), name, inner)
        inner.check_unread(_KNOWN_IN_PARTS, f"'{name}'")
        return text
    if not isinstance(value, list):
        return to_text(value, name)
    parts = read_parts(value, parent)
    if parts.reasoning or parts.calls or parts.replies:
        raise DataError(f"'{name}' has parts that are not text. Give text.")
    return "".join(parts.texts)


def reply_text(value: Any, parent: Fields) -> str:
    """Convert a tool's result (text, text parts or any JSON value) to text."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        if all(map(_is_a_text_part, value)) or any(map(_is_a_media_part, value)):
            return plain_text(value, "content", parent)
        if len(value) == 1 and [*value[0]] == ["json"]:
            value = value[0]["json"]
    return json.dumps(value, ensure_ascii=False, default=lambda item: to_text(item, "content"))


def _is_a_text_part(item: dict[str, Any]) -> bool:
    if {key for key, value in item.items() if value is not None} == {"text"}:
        return True
    keys = _content_keys(item)
    return item.get("type") in _TEXT_PARTS and keys <= _PART_KEYS and bool({"text", "value"} & keys)


def _is_a_media_part(item: dict[str, Any]) -> bool:
    """Whether a tool's item holds media. One that only describes a video, say, does not."""
    keys = _content_keys(item)
    if item.get("type") is None:  # Bedrock names the kind in the part's only key.
        inner = item[next(iter(keys))] if len(keys) == 1 and keys <= MEDIA else None
        return isinstance(inner, dict) and "source" in inner
    kind = str(item["type"])
    if kind.removeprefix("input_") not in MEDIA:
        return False
    holds_the_medium = bool({"data", kind} & keys) or isinstance(item.get("source"), dict)
    return holds_the_medium or (bool(keys) and keys <= _PART_KEYS)


def _content_keys(item: dict[str, Any]) -> set[str]:
    """Return the keys besides bookkeeping, and besides the nulls that a table adds."""
    return {
        key
        for key, value in item.items()
        if value is not None and not is_harmless(str(key).lower(), value)
    }


def _read_part(part: Fields, parts: Parts) -> None:
    """Add one part to `parts`, by its kind."""
    # Gemini and Bedrock give no type: the name of the part's field is that.
    kind = str(
        part.get("type") or part.first_name((*_PART_KINDS, "value")) or next(iter(part), "text")
    )
    kind = "text" if kind == "value" else kind.lower()
    if kind in IMAGE_PARTS and part.notes.images is not None:
        parts.texts.append(read_image_part(part, kind))
        part.check_unread(_KNOWN_IN_PARTS, "an image's part")
        return
    if kind not in _PART_KINDS:
        raise DataError(
            f"It has a part of type {excerpt(kind)}. {why_not_read(kind)} Remove the row."
        )
    value = part.first(("text", "value", kind))
    if kind in _CALL_PARTS:
        parts.calls.append(parse_call(part) if value is None else read_call(value, part))
        if value is None:  # The part is the call itself, whose keys are checked by now.
            return
    elif kind in _REPLY_PARTS:
        reply = part if value is None else part.inner(value, "A tool's reply")
        parts.replies.append(_read_reply(reply))
        if reply is not part:
            reply.check_unread(_KNOWN_IN_PARTS, "a tool's reply")
    elif kind in _REASONING_PARTS or as_flag(part.get("thought")):
        if isinstance(value, dict):
            value = value.get("reasoningText", value)
        parts.reasoning.append(plain_text(value, kind, part))
    else:
        parts.texts.append(to_text(value, "text"))
    part.check_unread(_KNOWN_IN_PARTS, "a part")


def _read_reply(reply: Fields) -> Message:
    labels = {
        "name": reply.get("name"),
        "tool_call_id": reply.first(("tool_use_id", "tooluseid", "tool_call_id", "id")),
    }
    content = reply_text(reply.first(("content", "response", "output"), ""), reply)
    return Message("tool", content, labels={k: to_text(v, k) for k, v in labels.items() if v})


def read_messages(fields: Fields, key: str) -> list[Message]:
    """Read the field `key` as a list of messages, or as a single one."""
    value = decode_json_cell(fields[key])
    given = [value] if isinstance(value, dict) else to_list(value, key)
    check_length(given)
    messages = []
    for number, raw in enumerate(given, 1):
        try:
            if not isinstance(raw, dict):
                raise DataError(f"It is {excerpt(raw)}. Give an object with 'role' and 'content'.")
            if message := _plain_message(raw):
                messages.append(message)
            else:
                messages += _read_message(fields.inner(raw, "It"))
        except DataError as error:
            raise DataError(f"Message {number}: {error}") from None
    return messages


def are_messages(value: Any) -> bool:
    """Whether the value is a list that begins with a message."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, dict) and any(str(key).strip().lower() in ROLE_FIELDS for key in first)


def holds_messages(fields: Fields, key: str) -> bool:
    """Whether a field that may also be text holds messages.

    JSON text of messages counts only in a table, which cannot hold them in any other way.
    """
    value = fields.peek(key)
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if not _LIKE_MESSAGES.match(value):
        return False
    are_json = all(
        isinstance(raw, dict)
        and str(raw.get("role", raw.get("from"))) in _ROLES
        and not raw.keys().isdisjoint((*_CONTENT, *_CALLS))
        for raw in _as_list(decode_json_cell(value))
    )
    if fields.are_cells and _MESSAGES_REPR.match(value):
        raise DataError(f"'{key}' has messages as Python prints them. Write them with json.dumps.")
    if are_json:
        how = "as messages" if fields.are_cells else "as text. For messages, give the list itself"
        fields.notes.remarks.append(f"'{key}' is the JSON text of messages, and is read {how}.")
    return are_json and fields.are_cells


def _plain_message(raw: dict[str, Any]) -> Message | None:
    """Fast path for a message of only a role and text, as nearly all are. None for any other."""
    role, content = raw.get("role") or raw.get("from"), raw.get("content") or raw.get("value")
    if len(raw) == 2 and type(content) is str and type(role) is str and role in _PLAIN_ROLES:
        return make_message(_PLAIN_ROLES[role], content)
    return None


def _read_message(raw: Fields) -> list[Message]:
    """Read one message. It becomes several if it carries tools' replies as parts."""
    # LangChain, and OpenAI's Responses, have a `type` in the role's place.
    spelled = to_text(raw.first(ROLE_FIELDS) or raw.get("type"), "role").strip().lower()
    if spelled not in _ROLES:
        hint = did_you_mean(spelled, _ROLES) or " Use system, user, assistant or tool."
        raise DataError(f"The role {excerpt(spelled)} is unknown.{hint}")
    role = _ROLES[spelled]
    if spelled in _CALL_ROLES and "name" in raw and raw.keys().isdisjoint((*_CONTENT, *_CALLS)):
        return [Message(role, "", _is_trained(raw, role), tool_calls=(parse_call(raw),))]

    parts = _read_content(raw, spelled)
    reasoning = to_text(raw.first(_REASONING, ""), "reasoning") + "".join(parts.reasoning)
    reasoning = without_tags(reasoning)
    trained = _is_trained(raw, role)
    message = make_message(role, "".join(parts.texts), trained, reasoning=reasoning.strip())
    if spelled in _CALL_ROLES and message.content.strip():
        message.content, called = tagged_calls(message.content)
        if not called:
            called, message.content = parse_json(message.content, "The function call"), ""
        parts.calls += [read_call(call, raw) for call in _as_list(called)]
    for name in filter(raw.has, _CALLS):
        value = raw[name]
        called = parse_json(value, f"'{name}'") if isinstance(value, str) else value
        parts.calls += [read_call(call, raw) for call in _as_list(called)]
    if raw.get("channel") == "analysis" and role == "assistant":  # As gpt-oss writes it.
        reasoning, message.content = reasoning + message.content, ""
    if role != "assistant" and (parts.calls or reasoning):
        raise DataError(f"A {role} message has tool calls or reasoning. Give it to the assistant.")
    if role not in ("user", "tool") and parts.replies:
        raise DataError(f"A {role} message has a tool's reply. Give it a message of its own.")
    if reasoning.strip():
        if message.reasoning.strip() not in ("", reasoning.strip()):
            raise DataError("It has reasoning both in a field and in <think> tags. Keep one.")
        message.reasoning, message.typed_reasoning = reasoning.strip("\n"), ""
    message.tool_calls = tuple(parts.calls)
    labels = {"name": raw.get("name"), "tool_call_id": raw.first(("tool_call_id", "call_id"))}
    message.labels = {key: to_text(text, key) for key, text in labels.items() if text is not None}
    _read_torchtune_flags(raw, message)
    raw.check_unread(_MESSAGE_KEYS, "a message")
    if parts.replies and not message.content:
        return parts.replies
    return [*parts.replies, message]


def _read_content(raw: Fields, spelled: str) -> Parts:
    """Read a message's content. `spelled` is its role as the row has it."""
    role = _ROLES[spelled]
    key, content = raw.first_name(_CONTENT), raw.first(_CONTENT)
    if role == "tool" and key != "parts" and content is not None:
        return Parts([reply_text(content, raw)])
    if spelled in _CALL_ROLES and isinstance(content, dict | list):
        calls = _as_list(content)
        if all(isinstance(call, dict) and {"name", "function"} & call.keys() for call in calls):
            return Parts(calls=[read_call(call, raw) for call in calls])
    if isinstance(content, list):
        return read_parts(content, raw, is_answer=role == "assistant")
    return Parts([] if content is None and role == "assistant" else [to_text(content, "content")])


def _is_trained(raw: Fields, role: str) -> bool:
    """Read a message's flags, and return whether it is trained."""
    # A true `mask` means opposite things in different tools, so it stays unread, and is an error.
    if role != "assistant" or as_flag(raw.peek("mask")) is False:
        raw.mark_read("mask")
    if role != "assistant":
        _read_prompt_flags(raw)
        return False
    is_trained = True
    for name in filter(raw.has, (*FLAGS, "masked")):
        if (flag := as_flag(raw[name])) is None:
            problem = "An answer is trained in full or not at all: give 1 for yes or 0 for no."
            raw.refuse(name, f"is {excerpt(raw[name])}. {problem}")
        elif name == "masked":
            is_trained = is_trained and not flag
        else:
            is_trained = is_trained and flag
    for name in _SPANS:
        if name in raw:  # In axolotl, an empty list trains none.
            raw.refuse(name, "trains parts of an answer, where all or none of it is trained here.")
    return is_trained


def _read_torchtune_flags(raw: Fields, message: Message) -> None:
    """Accept torchtune's `ipython` and `eot` where they only say what the message shows anyway."""
    involves_tool = bool(message.tool_calls) or message.role == "tool"
    if as_flag(raw.peek("ipython")) is False or involves_tool:
        raw.mark_read("ipython")
    if as_flag(raw.peek("eot")) or involves_tool:
        raw.mark_read("eot")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
