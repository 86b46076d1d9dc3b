"""Parsed records, and the reading of one message in any of the spellings that people use."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from erniekit.data.files.record import parse_json
from erniekit.errors import DataError
from erniekit.messages import did_you_mean, excerpt

MAX_MESSAGES = 1000

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response"), "tool"),
}
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_PLAIN_KEYS = {"role", "content"}


@dataclass(slots=True)
class Message:
    role: str
    content: str
    trained: bool = False
    reasoning: str = ""
    #: The think block as it was typed in front of `content`, where it was.
    typed_reasoning: str = ""
    #: Each has `name`, `arguments` (an object) and perhaps `id`.
    tool_calls: tuple[dict[str, Any], ...] = ()
    #: `name` and `tool_call_id`, which some templates print.
    labels: dict[str, str] | None = None


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)


@dataclass(slots=True)
class Preference:
    """Two conversations that begin with the same untrained prompt."""

    chosen: Conversation
    rejected: Conversation


@dataclass(slots=True)
class Document:
    """Text without a template. With a prompt, only `text` is trained, and it is never split."""

    text: str
    prompt: str | None = None


def text_of(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    raise DataError(f"'{name}' is {'missing' if value is None else excerpt(value)}. Give text.")


def list_of(value: Any, name: str) -> list[Any]:
    """A list, which a table can only hold as JSON text."""
    if isinstance(value, str):
        value = parse_json(value, f"'{name}'") if value.strip() else None
    if not isinstance(value, list | tuple | None):
        raise DataError(f"'{name}' is {excerpt(value)}. Give a list.")
    return list(value or ())


def flag_of(value: Any, name: str) -> bool:
    spelled = str(value).strip().lower()
    if spelled not in _FLAGS:
        raise DataError(f"'{name}' is {excerpt(value)}. Give 1 for yes or 0 for no.")
    return _FLAGS[spelled]


def said(role: str, content: str, trained: bool = True) -> Message:
    """A message of plain text. An answer's leading think block becomes its reasoning."""
    if role != "assistant":
        return Message(role, content)
    if thought := _INLINE_REASONING.match(content):
        return Message(role, content[thought.end() :], trained, thought[1].strip("\n"), thought[0])
    return Message(role, content, trained)


def read_messages(value: Any, name: str) -> list[Message]:
    """Read OpenAI or ShareGPT messages."""
    messages = []
    for number, raw in enumerate(list_of(value, name), 1):
        try:
            messages.append(_read_message(raw))
        except DataError as error:
            raise DataError(f"Message {number}: {error}") from None
    return messages


def _read_message(raw: Any) -> Message:
    if not isinstance(raw, dict):
        raise DataError(f"It is {excerpt(raw)}. Give an object with 'role' and 'content'.")
    is_plain = raw.keys() == _PLAIN_KEYS and isinstance(raw["content"], str)
    if is_plain and raw["role"] in ("system", "user", "assistant"):
        return said(raw["role"], raw["content"])
    raw = {key.strip().lower(): value for key, value in raw.items() if value is not None}
    spelled = text_of(raw.get("role", raw.get("from")), "role").strip().lower()
    if spelled not in _ROLES:
        hint = did_you_mean(spelled, _ROLES) or " Use system, user, assistant or tool."
        raise DataError(f"The role {excerpt(spelled)} is unknown.{hint}")
    role = _ROLES[spelled]
    content = raw.get("content", raw.get("value"))
    calls = list_of(raw.get("tool_calls"), "tool_calls")
    if "function_call" in raw:
        calls.append(raw["function_call"])
    reasoning = text_of(
        raw.get("reasoning_content", raw.get("reasoning", raw.get("thinking", ""))), "reasoning"
    )
    if role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content, thought, more_calls = _read_parts(content)
        reasoning, calls = reasoning + thought, calls + more_calls
    elif spelled == "function_call" and isinstance(content, dict):
        content = json.dumps(content)
    elif content is None and role == "assistant":
        content = ""

    trained = flag_of(raw.get("weight", 1), "weight") if role == "assistant" else False
    message = said(role, text_of(content, "content"), trained)
    if spelled == "function_call":
        called = parse_json(message.content, "The function call")
        calls += called if isinstance(called, list) else [called]
        message.content = ""
    if role != "assistant" and (calls or reasoning):
        raise DataError(f"A {role} message has tool calls or reasoning. Give it to the assistant.")
    if reasoning.strip():
        if message.reasoning.strip():
            raise DataError("It has reasoning both in a field and in <think> tags. Keep one.")
        message.reasoning, message.typed_reasoning = reasoning.strip("\n"), ""
    message.tool_calls = tuple(map(_read_call, calls))
    message.labels = {key: text_of(raw[key], key) for key in ("name", "tool_call_id") if key in raw}
    return message


def _are_parts(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") == "text" for part in content)
    )


def _read_parts(parts: list[Any]) -> tuple[str, str, list[Any]]:
    """Split content parts into text, reasoning and tool calls."""
    text, reasoning, calls = [], [], []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text"))
        value = part.get("text", part.get("value", part.get(kind)))
        if kind in ("text", "input_text", "output_text"):
            text.append(text_of(value, "text"))
        elif kind in ("reasoning", "thinking"):
            reasoning.append(text_of(value, kind))
        elif kind == "tool_call":
            calls.append(value)
        else:
            raise DataError(f"It has a part of type {excerpt(kind)}. Only text is trained: cut it.")
    return "".join(text), "".join(reasoning), calls


def _read_call(raw: Any) -> dict[str, Any]:
    raw = parse_json(raw, "A tool call") if isinstance(raw, str) else raw
    function = raw.get("function", raw) if isinstance(raw, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"The tool call {excerpt(raw)} has no name. Give 'name' and 'arguments'.")
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, "A tool call's 'arguments'")
    if not isinstance(arguments, dict):
        raise DataError(f"A tool call's arguments are {excerpt(arguments)}. Give an object.")
    call = {"name": function["name"], "arguments": arguments}
    return call | {"id": raw["id"]} if raw.get("id") else call


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Tool schemas in OpenAI's form, which templates expect."""
    tools = []
    for tool in list_of(value, "tools"):
        tool = parse_json(tool, "A tool") if isinstance(tool, str) else tool
        if not isinstance(tool, dict) or not ("function" in tool or "name" in tool):
            raise DataError(f"The tool {excerpt(tool)} has no name. Give an OpenAI tool schema.")
        tools.append(tool if "function" in tool else {"type": "function", "function": tool})
    return tools


def check_conversation(conversation: Conversation) -> None:
    """Refuse a conversation from which the model would learn nothing, or to say nothing."""
    messages = conversation.messages
    if len(messages) > MAX_MESSAGES:
        raise DataError(f"The row is over the limit of {MAX_MESSAGES:,} messages. Split it.")
    if not any(message.role == "assistant" for message in messages):
        raise DataError("The row has no assistant turn, so nothing to learn. Add the answer.")
    messages[0].trained = False  # An opening greeting answers nothing: it is context.
    has_prompt = False
    for message in messages:
        has_text = bool(message.content) and not message.content.isspace()
        if message.trained and not has_prompt:
            raise DataError("The prompt is empty. Fill it in or remove the row.")
        if message.trained and not (has_text or message.tool_calls):
            raise DataError("An answer is empty, which teaches silence. Fill it in or remove it.")
        has_prompt = has_text if message.role == "user" else has_prompt or has_text
