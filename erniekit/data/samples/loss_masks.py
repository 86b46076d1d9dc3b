"""Tokenise a conversation's turns and mark which tokens are trained.

Each trained token sees exactly the context that inference would give it.
"""

import json
import re
from collections.abc import Iterator, Sequence

from erniekit.data.formats.conversation import THINK_CLOSE, THINK_OPEN, Conversation, Message
from erniekit.data.images.placeholders import ImageInputs, ImageSpan
from erniekit.data.samples.sample import Branch, Span
from erniekit.data.tokenization.encoder import QUOTE_MARK
from erniekit.data.tokenization.renderer import ChatRenderer, NotRendered, Prepared
from erniekit.data.tokenization.vocabulary import ID_BYTES, Ids, Place, as_ids
from erniekit.errors import DataError

# WAS-MODULE-DOC What follows a turn's prompt, with its think tags closed and single.


_TAGS_AT_THE_END = re.compile(r"(?:<think>\s*)?(?:</think>\s*)?\Z")
_EMPTY_THOUGHT = re.compile(r"\s*(?:<think>\s*)?</think>\n*")
_OPENING = re.compile(r"\s*<think>")


def answer_after(prompt: str, whole: str, message: Message, renderer: ChatRenderer) -> str:
    """`whole` is the rendering with the answer. The prompt is kept, since inference gives it."""
    # DeepSeek, GLM and Gemma end the prompt in tags that their rendered answer does not have.
    tags = ""
    if "think>" in (ending := prompt[-64:]):
        tags = _TAGS_AT_THE_END.search(ending)[0]  # type: ignore[index]
    elif renderer.traits.empty_thought and prompt.endswith(renderer.traits.empty_thought):
        tags = renderer.traits.empty_thought
    if whole.startswith(prompt):
        answer = whole[len(prompt) :]
    else:
        answer = _after(
            prompt.removesuffix(tags), whole, renderer.traits.opening.removesuffix(tags)
        )
    if not tags and not message.reasoning:
        return answer
    reasoning = renderer.encoder.quote(message.reasoning)

    if renderer.traits.has_thought(prompt):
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
    elif renderer.traits.shows_reasoning and reasoning.strip() in answer:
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


# WAS-MODULE-DOC A conversation to branches, so that each trained token sees what inference would
# show it.


# No token is this long, so text beyond this many characters a token need not be tokenised.
MAX_TOKEN_CHARS = 256
_DISTINCT_CHARS = 24
_NO_PROMPT = "The prompt has no tokens. Fill it in or remove the row."


def leading_branches(
    conversation: Conversation,
    renderer: ChatRenderer,
    limit: int,
    image_inputs: ImageInputs | None = None,
) -> tuple[list[Branch], int]:
    """Branches for the trained turns before the first that exceeds `limit`.

    Also returns the length that this turn needs at least, or 0 if all fit.
    """
    encoder = renderer.encoder
    branches: list[Branch] = []
    learned = b""
    for number, prompt, answer, closer, stop in _trained_turns(conversation, renderer):
        if len(prompt) + len(answer) > limit * MAX_TOKEN_CHARS:
            return branches, limit + 1
        ids, context = encoder.encode_with_and_without(prompt, answer)
        if not context:
            raise DataError(_NO_PROMPT)
        if not ids.startswith(context):  # A token would straddle the boundary.
            ids = context + encoder.encode(answer, Place.MID_TEXT)
        images: Sequence[ImageSpan] = ()
        if image_inputs:
            answer_ids = image_inputs.stamped(ids[len(context) :], [])[0]
            context, images = image_inputs.stamped(
                context, image_inputs.views_before(conversation, number)
            )
            ids = context + answer_ids
        if (length := len(ids) // ID_BYTES + 1) > limit:
            return branches, length
        spans = [Span(len(context) // ID_BYTES, len(ids) // ID_BYTES, stop)]
        if branches and len(context) > len(learned) and context.startswith(learned):
            spans = branches.pop().spans + spans
        branches.append(Branch(ids + as_ids([closer]), spans, images=images))
        learned = ids
    return branches, 0


def asked(conversation: Conversation, renderer: ChatRenderer) -> tuple[Ids, str]:
    """The prompt of a last answer, as training has it, and that answer as it is rendered.

    Where no answer ends the conversation, all of it is the prompt.
    """
    messages = conversation.messages
    number = len(messages) - (messages[-1].role == "assistant")
    prepared = renderer.prepare(conversation)
    prompt = _prompt(prepared, number, _unusual_places(messages), renderer)
    answer = ""
    if number < len(messages) and messages[number].tool_calls:
        answer = _answer(prepared, number, prompt, messages[number], renderer)[0]
    if not (ids := renderer.encoder.encode(prompt)):
        raise DataError(_NO_PROMPT)
    return ids, answer.replace(QUOTE_MARK, "")


def _trained_turns(
    conversation: Conversation, renderer: ChatRenderer
) -> Iterator[tuple[int, str, str, int, int]]:
    """For each: its number, prompt and answer, the input's next token, and the trained one."""
    prepared, unseen = renderer.prepare(conversation), _unusual_places(conversation.messages)
    for number, message in enumerate(conversation.messages):
        if message.trained:
            prompt = _prompt(prepared, number, unseen, renderer)
            # A template may forget old replies, but not a system prompt.
            unseen = [n for n in unseen if n > number or prepared.messages[n]["role"] == "system"]
            yield number, prompt, *_answer(prepared, number, prompt, message, renderer)


def _prompt(prepared: Prepared, number: int, unseen: list[int], renderer: ChatRenderer) -> str:
    messages, tools, variables = prepared
    prompt = renderer.template.render(messages[:number], tools, variables, prompt=True)
    for place in unseen:
        if place < number:
            _check_shown(place, prompt, Prepared(messages[:number], tools, variables), renderer)
    return prompt


def _answer(
    prepared: Prepared, number: int, prompt: str, message: Message, renderer: ChatRenderer
) -> tuple[str, int, int]:
    messages, tools, variables = prepared
    whole = renderer.template.render(messages[: number + 1], tools, variables, prompt=False)
    answer = answer_after(prompt, whole, message, renderer)
    _check_nothing_is_lost(answer, message, renderer)
    return _cut_at_end_of_turn(answer, renderer)


def _unusual_places(messages: list[Message]) -> list[int]:
    """Of the messages that may be dropped though the template's probes were not."""
    roles = [message.role for message in messages]
    turns = roles[roles[0] == "system" :]
    if turns.count("user") == len(turns[::2]) and turns[1::2].count("assistant") == len(turns) // 2:
        return []
    return [n for n, message in enumerate(messages) if message.content and not message.trained]


def _check_shown(place: int, prompt: str, history: Prepared, renderer: ChatRenderer) -> None:
    message = history.messages[place]
    # A short text may be there by chance, and one that is missing may only have been escaped.
    text = message["content"]
    is_there = isinstance(text, str) and len(text) > _DISTINCT_CHARS and text in prompt
    if not is_there and not renderer.shows(place, history):
        raise NotRendered(f"the {message['role']} message in place {place + 1}")


def _check_nothing_is_lost(answer: str, message: Message, renderer: ChatRenderer) -> None:
    quote = renderer.encoder.quote
    if quote(renderer.without_wrapper(message.content)).strip() not in answer:
        raise NotRendered("an answer's text")
    if message.reasoning and quote(message.reasoning).strip() not in answer:
        raise NotRendered("reasoning")
    names = [quote(call["name"]) for call in message.tool_calls]
    for name in set(names):
        spellings = (name, *(json.dumps(name, ensure_ascii=on)[1:-1] for on in (False, True)))
        if max(map(answer.count, spellings)) < names.count(name):
            raise NotRendered("a tool call")


def _cut_at_end_of_turn(answer: str, renderer: ChatRenderer) -> tuple[str, int, int]:
    controls = renderer.encoder.controls
    closer = renderer.end_of_turn
    stop = renderer.stop_id
    if closer is None:  # As in GLM, where only the next turn's role token follows an answer.
        spacing = renderer.closing[len(renderer.closing.rstrip()) :]
        return answer.removesuffix(spacing), stop, stop
    if closer not in answer:  # Some templates close a tool call with a token of its own.
        closer = next(reversed(renderer.encoder.controls_in(answer)), None)
        is_last = closer and answer.rstrip().endswith(closer)
        # Unless generation stops on that token, the model must learn to end its turn after it.
        if closer is None or not is_last or controls[closer].id not in renderer.stop_ids:
            return answer, stop, stop
        stop = controls[closer].id
    answer = answer[: answer.rindex(closer)]
    return answer.rstrip() if controls[closer].lstrip else answer, controls[closer].id, stop
