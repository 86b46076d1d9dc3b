"""Parsed records: a conversation, a preference or a document."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from erniekit.data.rows.fields import Notes
from erniekit.data.rows.thinking import THINK_CLOSE, THINK_OPEN, is_unclosed, split_thought
from erniekit.errors import DataError

MAX_MESSAGES = 1000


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
    #: For the chat template, such as `enable_thinking`.
    variables: dict[str, Any] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes, compare=False)
    #: Paths, addresses or files' contents. The messages' text has a mark for each.
    pictures: list[Any] = field(default_factory=list)
    #: Whether its last answer is a good one, where the row says so.
    is_good: bool | None = None


@dataclass(slots=True)
class Preference:
    """Two conversations that begin with the same untrained prompt."""

    chosen: Conversation
    rejected: Conversation
    #: By how much the chosen one's score is higher, where the row has scores.
    gap: float | None = None

    @property
    def notes(self) -> Notes:
        return self.chosen.notes


@dataclass(slots=True)
class Document:
    """Text without a template. With a prompt, only `text` is trained, and it is never split."""

    text: str
    prompt: str | None = None
    trained: bool = True
    notes: Notes = field(default_factory=Notes, compare=False)


def said(role: str, content: str, trained: bool = True, *, reasoning: str = "") -> Message:
    """A message of plain text. An answer's leading think block becomes its reasoning."""
    if role != "assistant":
        return Message(role, content)
    # Where the reasoning is known, a lone closing tag can only end a copy of it.
    needs_opening = bool(reasoning) and not content.lstrip().startswith(reasoning)
    if thought := split_thought(content, needs_opening=needs_opening):
        return Message(role, thought.answer, trained, thought.reasoning, thought.typed)
    return Message(role, content, trained)


def alternating(turns: Iterable[str], first: str = "user") -> list[Message]:
    roles = ("user", "assistant") if first == "user" else ("assistant", "user")
    return [said(roles[number % 2], turn) for number, turn in enumerate(turns)]


def check_length(messages: list[Any]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise DataError(f"The row is over the limit of {MAX_MESSAGES:,} messages. Split it.")


def check_conversation(conversation: Conversation) -> None:
    """Refuse a conversation from which the model would learn nothing, or to say nothing."""
    messages = conversation.messages
    check_length(messages)
    if not any(message.role == "assistant" for message in messages):
        raise DataError("The row has no assistant turn, so nothing to learn. Add the answer.")
    messages[0].trained = False  # An opening greeting answers nothing: it is context.
    has_prompt = False
    for message in messages:
        has_text = bool(message.content) and not message.content.isspace()
        if message.role == "assistant" and is_unclosed(message.content):
            raise DataError(
                f"An answer opens {THINK_OPEN} and never closes it, which teaches the model not to "
                f"answer. Add {THINK_CLOSE} and the answer, or remove the row."
            )
        if message.trained and not has_prompt:
            raise DataError("The prompt is empty. Fill it in or remove the row.")
        if message.trained and not (has_text or message.tool_calls):
            raise DataError("An answer is empty, which teaches silence. Fill it in or remove it.")
        has_prompt = has_text if message.role == "user" else has_prompt or has_text


def conversations_in(row: Conversation | Preference | Document) -> list[Conversation]:
    if isinstance(row, Preference):
        return [row.chosen, row.rejected]
    return [row] if isinstance(row, Conversation) else []
