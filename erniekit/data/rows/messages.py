"""A list of messages, in any of the spellings that people use."""

import re
from typing import Any

from erniekit.data.files.record import parse_json
from erniekit.data.rows.calls import TOOL_FIELDS, call_of, read_call, tagged_calls
from erniekit.data.rows.conversation import Message, check_length, said
from erniekit.data.rows.fields import Fields
from erniekit.data.rows.parts import FLAGS, Parts, read_flags_of_a_prompt, read_parts, reply_text
from erniekit.data.rows.thinking import without_tags
from erniekit.data.rows.values import as_flag, list_of, structure_of, text_of
from erniekit.errors import DataError
from erniekit.messages import did_you_mean, excerpt

#: Roles whose content is a call.
_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response"), "tool"),
    "function_call_output": "tool",
}
_PLAIN_ROLES = {name: role for name, role in _ROLES.items() if name not in _CALLERS}
ROLE_FIELDS = ("role", "from")
_CONTENT = ("content", "value", "parts", "text", "refusal", "output")
_REASONING = ("reasoning_content", "reasoning", "thinking", "thoughts")
_CALLS = ("tool_calls", "toolcalls", "function_calls", "function_call", "tool_call")
_KNOWN = frozenset((*ROLE_FIELDS, *_CONTENT, *_REASONING, *_CALLS, *TOOL_FIELDS, "mask"))
_SPANS = ("train_detail", "training_detail", "reasoning_training_detail")
_LIKE_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value)["']""")
_PYTHONS_MESSAGES = re.compile(
    r"(?s)\[?\{(?=')(.*?, )?'(role|from)': '(system|user|human|assistant|gpt)'"
)


def read_messages(fields: Fields, key: str) -> list[Message]:
    value = structure_of(fields[key])
    given = [value] if isinstance(value, dict) else list_of(value, key)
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
    """Whether it is a list that begins with a message."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, dict) and any(str(key).strip().lower() in ROLE_FIELDS for key in first)


def holds_messages(fields: Fields, key: str) -> bool:
    """For a field that may be text too. Only a table has to hold messages as JSON text."""
    value = fields.peek(key)
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if not _LIKE_MESSAGES.match(value):
        return False
    are_json = all(
        isinstance(raw, dict)
        and str(raw.get("role", raw.get("from"))) in _ROLES
        and not raw.keys().isdisjoint((*_CONTENT, *_CALLS))
        for raw in _as_list(structure_of(value))
    )
    if fields.are_cells and _PYTHONS_MESSAGES.match(value):
        raise DataError(f"'{key}' has messages as Python prints them. Write them with json.dumps.")
    if are_json:
        how = "as messages" if fields.are_cells else "as text. For messages, give the list itself"
        fields.notes.remarks.append(f"'{key}' is the JSON text of messages, and is read {how}.")
    return are_json and fields.are_cells


def _plain_message(raw: dict[str, Any]) -> Message | None:
    """Nearly all messages are a role and text, and need no accounting."""
    role, content = raw.get("role") or raw.get("from"), raw.get("content") or raw.get("value")
    if len(raw) == 2 and type(content) is str and type(role) is str and role in _PLAIN_ROLES:
        return said(_PLAIN_ROLES[role], content)
    return None


def _read_message(raw: Fields) -> list[Message]:
    """Several, where a message carries tools' replies as parts."""
    # LangChain, and OpenAI's Responses, have a `type` in the role's place.
    spelled = text_of(raw.first(ROLE_FIELDS) or raw.get("type"), "role").strip().lower()
    if spelled not in _ROLES:
        hint = did_you_mean(spelled, _ROLES) or " Use system, user, assistant or tool."
        raise DataError(f"The role {excerpt(spelled)} is unknown.{hint}")
    role = _ROLES[spelled]
    if spelled in _CALLERS and "name" in raw and raw.keys().isdisjoint((*_CONTENT, *_CALLS)):
        return [Message(role, "", _is_trained(raw, role), tool_calls=(call_of(raw),))]

    parts = _content(raw, spelled)
    reasoning = text_of(raw.first(_REASONING, ""), "reasoning") + "".join(parts.thoughts)
    reasoning, trained = without_tags(reasoning), _is_trained(raw, role)
    message = said(role, "".join(parts.texts), trained, reasoning=reasoning.strip())
    if spelled in _CALLERS and message.content.strip():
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
    message.labels = {key: text_of(text, key) for key, text in labels.items() if text is not None}
    _read_torchtunes_marks(raw, message)
    raw.settle(_KNOWN, "a message")
    return [*parts.replies, *([message] if message.content or not parts.replies else ())]


def _content(raw: Fields, spelled: str) -> Parts:
    role, key, content = _ROLES[spelled], raw.name_among(_CONTENT), raw.first(_CONTENT)
    if role == "tool" and key != "parts" and content is not None:
        return Parts([reply_text(content, raw)])
    if spelled in _CALLERS and isinstance(content, dict | list):
        calls = _as_list(content)
        if all(isinstance(call, dict) and {"name", "function"} & call.keys() for call in calls):
            return Parts(calls=[read_call(call, raw) for call in calls])
    if isinstance(content, list):
        return read_parts(content, raw, of_an_answer=role == "assistant")
    return Parts([] if content is None and role == "assistant" else [text_of(content, "content")])


def _is_trained(raw: Fields, role: str) -> bool:
    # A `mask` that is on means opposite things in different tools, so it is left as a fault.
    if role != "assistant" or as_flag(raw.peek("mask")) is False:
        raw.get("mask")
    if role != "assistant":
        read_flags_of_a_prompt(raw)
        return False
    is_trained = True
    for name in filter(raw.has, (*FLAGS, "masked")):
        if (flag := as_flag(raw[name])) is None:
            problem = "An answer is trained in full or not at all: give 1 for yes or 0 for no."
            raw.refuse(name, f"is {excerpt(raw[name])}. {problem}")
        else:
            is_trained &= flag != (name == "masked")
    for name in (name for name in _SPANS if name in raw):  # In axolotl, an empty list trains none.
        raw.refuse(name, "trains parts of an answer, where all or none of it is trained here.")
    return is_trained


def _read_torchtunes_marks(raw: Fields, message: Message) -> None:
    """They are read where they only say what the message shows anyway."""
    is_of_a_tool = bool(message.tool_calls) or message.role == "tool"
    if as_flag(raw.peek("ipython")) is False or is_of_a_tool:
        raw.get("ipython")
    if as_flag(raw.peek("eot")) or is_of_a_tool:
        raw.get("eot")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
