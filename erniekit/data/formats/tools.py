"""Read tool calls and tool schemas in any provider's spelling, and normalise agents' logs.

A chat template expects one message for a turn, replies in the order of their calls, and the tools
listed once.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from erniekit.data.formats.conversation import Message
from erniekit.data.formats.fields import Fields
from erniekit.data.formats.values import decode_json_cell, to_dict, to_list
from erniekit.data.sources.records import parse_json
from erniekit.errors import DataError
from erniekit.utils.text import excerpt, some_of

TOOL_FIELDS = ("tools", "functions", "toolconfig", "tool_config")
_ARGUMENTS = ("arguments", "args", "parameters", "input", "params")
_IDS = ("id", "call_id", "tooluseid")
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_PYTHON_TYPES = {
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"},
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}


def read_call(raw: Any, parent: Fields) -> dict[str, Any]:
    """Read a tool call that is given as an object or as JSON text."""
    raw = parse_json(raw, "A tool call") if isinstance(raw, str) else raw
    if not isinstance(raw, dict):
        raise _nameless_call_error(raw)
    return parse_call(parent.inner(raw, "A tool call"))


def parse_call(outer: Fields) -> dict[str, Any]:
    """Return a call as `name`, `arguments` and perhaps `id`. It may be wrapped in `function`."""
    wrapped = isinstance(outer.peek("function"), dict)
    function = outer.inner(outer["function"], "A tool call") if wrapped else outer
    if not isinstance(name := function.get("name"), str):
        raise _nameless_call_error(dict(outer))
    arguments, call_id = function.first(_ARGUMENTS), outer.first(_IDS)
    outer.mark_read("type", "index")  # These say only that it is a call, and which.
    levels = [function, outer] if wrapped else [outer]
    if arguments is None and (strays := [key for level in levels for key in level.unread()]):
        raise DataError(
            f"A tool call has {some_of(map(excerpt, strays))} and no 'arguments', so it would be "
            "trained without any. Put them in 'arguments'."
        )
    for level in levels:
        level.check_unread((*_ARGUMENTS, "name"), "a tool call")
    if isinstance(arguments, str) and arguments.lstrip().startswith('"'):  # Encoded twice.
        arguments = parse_json(arguments, "'arguments'")
    call = {"name": name, "arguments": to_dict(arguments or None, "arguments")}
    return call | {"id": call_id} if call_id else call


def _nameless_call_error(raw: Any) -> DataError:
    return DataError(f"The tool call {excerpt(raw)} has no name. Give 'name' and 'arguments'.")


def tagged_calls(text: str) -> tuple[str, list[Any]]:
    """Split `text <tool_call>{...}</tool_call> ...` into the text and the calls, if it has any."""
    words, *blocks = text.split(_OPEN)
    calls = [decode_json_cell(block.rstrip().removesuffix(_CLOSE)) for block in blocks]
    if calls and all(isinstance(call, dict) and "name" in call for call in calls):
        return words.rstrip(), calls
    return text, []


def listed_calls(value: Any, tools: list[dict[str, Any]]) -> list[Any]:
    """Return the value if it is a JSON list of nothing but calls to these tools, and else []."""
    calls, names = decode_json_cell(value), tool_names(tools)
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        return []
    fits = all(c.get("name") in names and not c.keys().isdisjoint(_ARGUMENTS) for c in calls)
    return calls if fits else []


def tool_names(tools: list[dict[str, Any]]) -> list[Any]:
    return [tool["function"].get("name") for tool in tools]


def read_tools(fields: Fields) -> list[dict[str, Any]]:
    """Read the row's tool schemas in OpenAI's form, which chat templates expect."""
    if fields.keys().isdisjoint(TOOL_FIELDS):
        return []
    name = fields.first_name(TOOL_FIELDS) or ""
    fields.structured(name)
    value = decode_json_cell(fields.first(TOOL_FIELDS))
    for other in TOOL_FIELDS[2:]:  # Beside `tools`, Gemini's only says when to call them.
        if other != name:
            fields.hide(other)
    if isinstance(value, dict):  # Bedrock's `toolConfig`, or a lone tool.
        value = value.get("tools", [value] if value else [])
    return [tool for entry in to_list(value, name) for tool in _read_tools(entry)]


def _read_tools(tool: Any) -> Iterator[dict[str, Any]]:
    """Yield the schemas in one entry, which may be OpenAI's, Anthropic's, Gemini's or Bedrock's."""
    tool = parse_json(tool, "A tool") if isinstance(tool, str) else tool
    given = tool if isinstance(tool, dict) else {}
    if declared := given.get("functionDeclarations") or given.get("function_declarations"):
        for entry in to_list(declared, "functionDeclarations"):
            yield from _read_tools(entry)
    elif "toolSpec" in given:
        yield from _read_tools(given["toolSpec"])
    elif isinstance(given.get("function"), dict):
        yield given
    elif "name" in given:
        yield {"type": "function", "function": dict(map(_to_openai_key, given.items()))}
    else:
        raise DataError(f"The tool {excerpt(tool)} has no name. Give an OpenAI tool schema.")


def _to_openai_key(item: tuple[str, Any]) -> tuple[str, Any]:
    """Rename another provider's key for a tool's schema to OpenAI's `parameters`."""
    key, value = item
    if key not in ("input_schema", "inputSchema", "parametersJsonSchema"):
        return item
    if isinstance(value, dict) and [*value] == ["json"]:
        value = value["json"]
    return "parameters", value


def with_json_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Convert xlam's bare parameters, which have Python's types, to a JSON schema."""
    bare = tool["function"].get("parameters")
    if not isinstance(bare, dict) or not all(isinstance(spec, dict) for spec in bare.values()):
        return tool
    if [*bare] == ["properties"]:
        return tool
    properties, required = {}, []
    for name, parameter in bare.items():
        spelled = str(parameter.get("type", ""))
        kind = _PYTHON_TYPES.get(re.split(r"\W", spelled)[0].lower())
        properties[name] = parameter | {"type": kind} if kind else parameter
        if "optional" not in spelled.lower() and "default" not in parameter:
            required.append(name)
    schema = {"type": "object", "properties": properties, "required": required}
    return tool | {"function": tool["function"] | {"parameters": schema}}


def lists_tools(messages: list[Message], tools: list[dict[str, Any]]) -> bool:
    """Whether the system prompt already lists all the tools, as in Hermes' rows."""
    system = messages[0].content if messages and messages[0].role == "system" else ""
    listing = system.partition("<tools>")[2].rpartition("</tools>")[0]
    return all(f'"{n}"' in listing or f"'{n}'" in listing for n in tool_names(tools))


def with_tagged_calls_read(message: Message, fields: Fields) -> Message:
    """Parse an answer's `<tool_call>` tags, so that the template renders them in its syntax."""
    if message.role != "assistant" or "<tool_call>" not in message.content:
        return message
    words, tagged = tagged_calls(message.content)
    calls = [read_call(call, fields) for call in tagged]
    # Some logs keep the raw text beside the calls that were parsed from it.
    plain = [{"name": call["name"], "arguments": call["arguments"]} for call in message.tool_calls]
    new = () if calls == plain else calls
    return replace(message, content=words, tool_calls=(*new, *message.tool_calls))


def joined_turns(messages: list[Message]) -> list[Message]:
    """Join consecutive answers into one turn. Apart, each would teach the model to stop midway."""
    joined = messages[:1]
    for message in messages[1:]:
        earlier = joined[-1]
        if message.role != "assistant" or earlier.role != "assistant":
            joined.append(message)
        elif earlier.trained == message.trained:
            joined[-1] = _merge_messages(earlier, message)
        elif earlier.tool_calls or message.tool_calls:
            raise DataError(
                "Of one turn's messages, some are marked as trained and some are not. "
                "Mark them alike."
            )
        else:
            joined.append(message)
    return joined


def with_replies_in_order(messages: list[Message]) -> list[Message]:
    """Sort tools' replies into the order of their calls, since most templates print no ids."""
    for number, message in enumerate(messages, 1):
        if len(message.tool_calls) > 1:
            ids = [str(call.get("id")) for call in message.tool_calls]
            replies = {
                (reply.labels or {}).get("tool_call_id"): reply
                for reply in messages[number : number + len(ids)]
                if reply.role == "tool"
            }
            if len(replies) == len(ids) and replies.keys() == set(ids):
                messages[number : number + len(ids)] = [replies[call_id] for call_id in ids]
    return messages


def _merge_messages(first: Message, second: Message) -> Message:
    def joined(*texts: str) -> str:
        return "\n\n".join(text for text in texts if text.strip())

    return replace(
        first,
        content=joined(first.content, second.content),
        reasoning=joined(first.reasoning, second.reasoning),
        typed_reasoning="" if second.reasoning else first.typed_reasoning,
        tool_calls=first.tool_calls + second.tool_calls,
    )
