"""Agents' logs as a chat template wants them: one message for a turn, and the tools once."""

from dataclasses import replace
from typing import Any

from erniekit.data.rows.calls import read_call, tagged_calls, tool_names
from erniekit.data.rows.conversation import Message
from erniekit.data.rows.fields import Fields
from erniekit.errors import DataError


def lists_tools(messages: list[Message], tools: list[dict[str, Any]]) -> bool:
    """Whether the system prompt has them all already, as in Hermes' rows."""
    system = messages[0].content if messages and messages[0].role == "system" else ""
    listing = system.partition("<tools>")[2].rpartition("</tools>")[0]
    return all(f'"{n}"' in listing or f"'{n}'" in listing for n in tool_names(tools))


def with_tagged_calls_read(message: Message, fields: Fields) -> Message:
    """So that the template writes them in the way that it announces the tools."""
    if message.role != "assistant" or "<tool_call>" not in message.content:
        return message
    words, tagged = tagged_calls(message.content)
    calls = [read_call(call, fields) for call in tagged]
    # Some logs keep the raw text beside the calls that were parsed from it.
    plain = [{"name": call["name"], "arguments": call["arguments"]} for call in message.tool_calls]
    new = () if calls == plain else calls
    return replace(message, content=words, tool_calls=(*new, *message.tool_calls))


def joined_turns(messages: list[Message]) -> list[Message]:
    """Answers in a row are one turn. Apart, each would teach the model to stop midway."""
    joined = messages[:1]
    for message in messages[1:]:
        earlier = joined[-1]
        if message.role != "assistant" or earlier.role != "assistant":
            joined.append(message)
        elif earlier.trained == message.trained:
            joined[-1] = _one_turn(earlier, message)
        elif earlier.tool_calls or message.tool_calls:
            raise DataError(
                "Of one turn's messages, some are marked as trained and some are not. "
                "Mark them alike."
            )
        else:
            joined.append(message)
    return joined


def with_replies_in_order(messages: list[Message]) -> list[Message]:
    """Most templates print no ids, so only its place says which call a reply answers."""
    for number, message in enumerate(messages, 1):
        if len(message.tool_calls) > 1:
            ids = [str(call.get("id")) for call in message.tool_calls]
            replies = {
                (reply.labels or {}).get("tool_call_id"): reply
                for reply in messages[number : number + len(ids)]
                if reply.role == "tool"
            }
            if len(replies) == len(ids) and replies.keys() == set(ids):
                messages[number : number + len(ids)] = [replies[one] for one in ids]
    return messages


def _one_turn(first: Message, second: Message) -> Message:
    def joined(*texts: str) -> str:
        return "\n\n".join(text for text in texts if text.strip())

    return replace(
        first,
        content=joined(first.content, second.content),
        reasoning=joined(first.reasoning, second.reasoning),
        typed_reasoning="" if second.reasoning else first.typed_reasoning,
        tool_calls=first.tool_calls + second.tool_calls,
    )
