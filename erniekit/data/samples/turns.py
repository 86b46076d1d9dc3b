"""A conversation to branches, so that each trained token sees what inference would show it."""

from collections.abc import Iterator
from typing import Any

from erniekit.data.rows.conversation import Conversation, Message
from erniekit.data.samples.sample import Branch, Span
from erniekit.data.text.dialect import Dialect
from erniekit.data.text.encoder import THINK_CLOSE, THINK_OPEN
from erniekit.data.text.vocabulary import ID_BYTES, Place, as_ids
from erniekit.errors import DataError

# No token is this long, so text beyond this many characters a token need not be tokenised.
MAX_TOKEN_CHARS = 256


def leading_branches(
    conversation: Conversation, dialect: Dialect, limit: int
) -> tuple[list[Branch], int]:
    """Branches for the trained turns before the first that exceeds `limit`.

    Also returns the length that this turn needs at least, or 0 if all fit.
    """
    encode = dialect.encoder.encode
    branches: list[Branch] = []
    learned = b""
    for prompt, answer, closer, stop in _trained_turns(conversation, dialect):
        if len(prompt) + len(answer) > limit * MAX_TOKEN_CHARS:
            return branches, limit + 1
        context = encode(prompt)
        if not context:
            raise DataError("The prompt has no tokens. Fill it in or remove the row.")
        ids = encode(prompt + answer)
        if not ids.startswith(context):  # A token would straddle the boundary.
            ids = context + encode(answer, Place.MID_TEXT)
        if (length := len(ids) // ID_BYTES + 1) > limit:
            return branches, length
        spans = [Span(len(context) // ID_BYTES, len(ids) // ID_BYTES, stop)]
        if branches and len(context) > len(learned) and context.startswith(learned):
            spans = branches.pop().spans + spans
        branches.append(Branch(ids + as_ids([closer]), spans))
        learned = ids
    return branches, 0


def _trained_turns(
    conversation: Conversation, dialect: Dialect
) -> Iterator[tuple[str, str, int, int]]:
    """For each: its prompt, its answer, the token after it in the input, and the trained one."""
    messages, tools = dialect.prepare(conversation)
    render = dialect.template.render
    for number, message in enumerate(conversation.messages):
        if message.trained:
            prompt = render(messages[:number], tools, prompt=True)
            whole = render(messages[: number + 1], tools, prompt=False)
            answer = _answer(prompt, whole, message, dialect)
            _check_nothing_is_lost(answer, message, dialect)
            yield prompt, *_cut_at_end_of_turn(answer, dialect)


def _answer(prompt: str, whole: str, message: Message, dialect: Dialect) -> str:
    """What follows the prompt, when the template has rendered the answer too."""
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    # DeepSeek and GLM end the prompt in a think tag that their rendered answer does not open.
    history, tag, space = prompt.rpartition(THINK_OPEN)
    if not tag or space.strip() or not whole.startswith(history):
        raise DataError(
            f"The chat template {dialect.template.name} contradicts itself: the turn that it "
            "renders does not begin with its own generation prompt, so the model would be trained "
            "in a context that inference never gives. Set chat_template to chatml, or to a file."
        )
    answer = whole[len(history) :]
    if answer.startswith(THINK_OPEN):
        return answer.removeprefix(THINK_OPEN).removeprefix(space)
    if message.reasoning and THINK_CLOSE not in answer:
        reasoning = dialect.encoder.quote(message.reasoning)
        return f"{reasoning}\n{THINK_CLOSE}\n\n" + answer.lstrip("\n")
    return answer


def _check_nothing_is_lost(answer: str, message: Message, dialect: Dialect) -> None:
    parts: list[tuple[str, Any]] = [("an answer's text", message.content)]
    if message.reasoning:
        parts.append(("reasoning", message.reasoning))
    parts += [("a tool call", call["name"]) for call in message.tool_calls]
    for what, text in parts:
        if dialect.encoder.quote(text).strip() not in answer:
            raise dialect.loses(what)


def _cut_at_end_of_turn(answer: str, dialect: Dialect) -> tuple[str, int, int]:
    controls = dialect.encoder.controls
    closer = dialect.end_of_turn
    stop = dialect.stop_id
    if closer is None:  # As in GLM, where only the next turn's role token follows an answer.
        spacing = dialect.closing[len(dialect.closing.rstrip()) :]
        return answer.removesuffix(spacing), stop, stop
    if closer not in answer:  # Some templates close a tool call with a token of its own.
        closer = next(reversed(dialect.encoder.controls_in(answer)), None)
        if closer is None or not answer.rstrip().endswith(closer):
            return answer, stop, stop
        stop = controls[closer].id
    answer = answer[: answer.rindex(closer)]
    return answer.rstrip() if controls[closer].lstrip else answer, controls[closer].id, stop
