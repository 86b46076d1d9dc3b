"""What follows a turn's prompt, with its think tags closed and single."""

import re

from erniekit.data.rows.conversation import Message
from erniekit.data.rows.thinking import THINK_CLOSE, THINK_OPEN
from erniekit.data.text.dialect import Dialect
from erniekit.errors import DataError

_TAGS_AT_THE_END = re.compile(r"(?:<think>\s*)?(?:</think>\s*)?\Z")
_EMPTY_THOUGHT = re.compile(r"\s*(?:<think>\s*)?</think>\n*")
_OPENING = re.compile(r"\s*<think>")


def answer_after(prompt: str, whole: str, message: Message, dialect: Dialect) -> str:
    """`whole` is the rendering with the answer. The prompt is kept, since inference gives it."""
    # DeepSeek, GLM and Gemma end the prompt in tags that their rendered answer does not have.
    tags = ""
    if "think>" in (ending := prompt[-64:]):
        tags = _TAGS_AT_THE_END.search(ending)[0]  # type: ignore[index]
    elif dialect.probes.empty_thought and prompt.endswith(dialect.probes.empty_thought):
        tags = dialect.probes.empty_thought
    if whole.startswith(prompt):
        answer = whole[len(prompt) :]
    else:
        answer = _after(prompt.removesuffix(tags), whole, dialect.probes.opening.removesuffix(tags))
    if not tags and not message.reasoning:
        return answer
    reasoning = dialect.encoder.quote(message.reasoning)

    if dialect.probes.has_thought(prompt):
        if reasoning:
            raise DataError(
                "The row has reasoning, and thinking is switched off, so the prompt ends after an "
                "empty thought. Switch it on in chat_template_kwargs, or set chat_template to "
                "chatml."
            )
        return answer[empty.end() :] if (empty := _EMPTY_THOUGHT.match(answer)) else answer
    if tags:  # The prompt has opened one.
        if opening := _OPENING.match(answer):
            answer = answer[opening.end() :].removeprefix(tags.removeprefix(THINK_OPEN))
        if THINK_CLOSE in answer and reasoning.strip() in answer:
            return answer
    elif dialect.probes.shows_reasoning and reasoning.strip() in answer:
        return answer
    # The template has left the reasoning out, or the closing tag.
    rest = answer[empty.end() :] if (empty := _EMPTY_THOUGHT.match(answer)) else answer
    start = "" if tags else f"{THINK_OPEN}\n"
    return f"{start}{reasoning}\n{THINK_CLOSE}\n\n" + rest.lstrip("\n")


def _after(history: str, whole: str, opening: str) -> str:
    if whole.startswith(history):
        return whole[len(history) :]
    # LFM2 keeps an answer's reasoning in the prompt, and drops it once the next answer is there.
    if opening.strip() and history.endswith(opening):
        before, _, answer = whole.rpartition(opening)
        if opening in whole and before.count(opening) + 1 == history.count(opening):
            return answer
    raise DataError(
        "The chat template contradicts itself: the turn that it renders does not begin with its "
        "own generation prompt, so the model would be trained in a context that inference never "
        "gives. Set chat_template to chatml, or to a file."
    )
