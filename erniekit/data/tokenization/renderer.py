"""Prepare a conversation for one chat template, whose traits are found by rendering probes."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from erniekit.data.formats.conversation import THINK_CLOSE, THINK_OPEN, Conversation, Message
from erniekit.data.formats.images import MARKS
from erniekit.data.formats.unsupported import IMAGE_SIZES
from erniekit.data.tokenization.chat_template import ANSWER, QUESTION, RESERVED, TOOL, ChatTemplate
from erniekit.data.tokenization.encoder import TextEncoder
from erniekit.data.tokenization.tokenizer import Tokenizer
from erniekit.errors import ConfigError, DataError

_CALL = {"name": "call_probe", "arguments": {"key": "value_probe"}}
# The variables by which templates switch thinking, each with its values for on and off.
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("reasoning_effort", "high", "none"),
)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thoughts")
# Rows may write a tag like <tool_call>, as system prompts do that explain it.
_XML_TAG = re.compile(r"</?\w+>")

# A longer message is not encoded ahead, since it may be left out as too long.
_LIKELY_CHARS = 8192
_REMEMBERED_MESSAGES = 24
_WRAPPED_REPLY = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)


class ReasoningTags(NamedTuple):
    """What an answer has before and after its reasoning, with the spacing that is trained."""

    before: str = f"{THINK_OPEN}\n"
    after: str = f"\n{THINK_CLOSE}\n\n"

    @property
    def opening(self) -> str:
        return self.before.strip()

    @property
    def closing(self) -> str:
        return self.after.strip()


THINK_TAGS = ReasoningTags()


class TemplateTraits:
    """What a chat template can express, found by rendering small conversations."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.exchange = self.render([QUESTION, ANSWER])
        before_answer = self.exchange.partition(ANSWER["content"])[0]
        asking = self.render([QUESTION], prompt=True)
        #: What the generation prompt adds to the history.
        self.opening = asking.removeprefix(self.render([QUESTION]))
        added = asking[len(before_answer) :] if asking.startswith(before_answer) else ""
        #: An empty reasoning block that only the generation prompt has, in tags other than <think>.
        self.empty_reasoning = added if added.strip() and "think>" not in added else ""

    def closes_reasoning(self, prompt: str) -> bool:
        """Whether the prompt leaves no room for reasoning, as when thinking is switched off."""
        tags = self.tags_at_the_end(prompt)
        return bool(tags) and tags.strip() != self.reasoning_tags.opening

    def tags_at_the_end(self, prompt: str) -> str:
        """Return the open or empty reasoning block in which a prompt ends, if it has one."""
        if self.empty_reasoning and prompt.endswith(self.empty_reasoning):
            return self.empty_reasoning
        found = self._trailing_tags.search(prompt[-64:])
        return found[0] if found else ""

    @cached_property
    def _trailing_tags(self) -> re.Pattern[str]:
        tags = self.reasoning_tags
        pattern = rf"{re.escape(tags.opening)}\s*(?:{re.escape(tags.closing)}\s*)?\Z"
        # Only </think> closes on its own. gpt-oss's closing is also how each of its prompts ends.
        return re.compile(rf"{pattern}|{THINK_CLOSE}\s*\Z")

    @cached_property
    def reasoning_tags(self) -> ReasoningTags:
        """The template's own tags around reasoning, such as [THINK], or else <think>."""
        before, after = self._around_reasoning
        if "think>" in before + after or not (before.strip() and after.strip()):
            return THINK_TAGS
        return ReasoningTags(before, after)

    @cached_property
    def header(self) -> tuple[str, str]:
        """The header of an answer's words, and the tag that ends any header, or two empty strings.

        In gpt-oss's harmony format, an answer is a series of messages. Each has a header such as
        <|channel|>final<|message|>, and the closing of reasoning stands between any two.
        """
        header = self._before_words
        end = re.search(r"(?<=.)<[^<>]+>\Z", header)
        return (header, end[0]) if end and self.reasoning_tags.before.endswith(end[0]) else ("", "")

    @cached_property
    def _before_words(self) -> str:
        """What a plain answer has before its words."""
        return self._written_answer(ANSWER).partition(ANSWER["content"])[0]

    @cached_property
    def _around_reasoning(self) -> tuple[str, str]:
        """What the template writes before and after reasoning, as far as it shows that."""
        if self.reasoning_key is None:
            opening, line_break, closing = self.empty_reasoning.partition("\n")
            return opening + line_break, line_break + closing
        reasoning = {self.reasoning_key: "ReasoningProbe"}
        before, found, rest = self._written_answer(ANSWER | reasoning).partition("ReasoningProbe")
        if found:
            return before, rest.partition(ANSWER["content"])[0].removesuffix(self._before_words)
        calling = self._calling_answer
        before, _, rest = self._written_answer(calling | reasoning).partition("ReasoningProbe")
        return before, rest.removesuffix(self._written_answer(calling))

    def _written_answer(self, answer: dict[str, Any]) -> str:
        """Render an answer with thinking on. Returns what follows the prompt, if anything does."""
        prompt = self.render([QUESTION], prompt=True, variables=self.thinking_switch)
        whole = self.render([QUESTION, answer], variables=self.thinking_switch)
        return whole[len(prompt) :] if whole.startswith(prompt) else ""

    @cached_property
    def _calling_answer(self) -> dict[str, Any]:
        return _tool_call_probe(*self.call_style) if self.call_style else ANSWER

    @property
    def shows_reasoning(self) -> bool:
        return bool(self.reasoning_key) or self.keeps_inline_reasoning

    @cached_property
    def shows_tools(self) -> bool:
        return "tool_probe" in self.render([QUESTION], [TOOL])

    @cached_property
    def rendered_image(self) -> str:
        """The rendering of a question with an image, given as a content part."""
        parts = [{"type": "image"}, {"type": "text", "text": QUESTION["content"]}]
        return self.render([{**QUESTION, "content": parts}])

    @cached_property
    def spacing(self) -> str:
        """What the template writes between a prompt and its answer."""
        before = self.exchange.partition(ANSWER["content"])[0]
        between = before.removeprefix(self.render([QUESTION], prompt=True))
        return between if between.isspace() else ""

    @cached_property
    def reasoning_spacing(self) -> str:
        """What the template writes between a prompt and the tag that opens reasoning."""
        answer = self.exchange.removeprefix(self.render([QUESTION], prompt=True))
        tags = self.reasoning_tags
        before = (answer if tags == THINK_TAGS else tags.before).partition(tags.opening)[0]
        return before if before.isspace() else ""

    @cached_property
    def wrapper(self) -> tuple[str, str]:
        """The tags around an answer's words, such as <response>, each with its inner spacing."""
        found = re.search(rf"(<(\w+)>\s*){ANSWER['content']}(\s*</\2>)", self.exchange)
        prompt = self.render([QUESTION], prompt=True).rpartition(QUESTION["content"])[2]
        # A tag that the prompt opens, such as <assistant>, is around the whole turn.
        return (found[1], found[3]) if found and f"<{found[2]}>" not in prompt else ("", "")

    @cached_property
    def shows_names(self) -> bool:
        return "NameProbe" in self.render([{**QUESTION, "name": "NameProbe"}])

    @cached_property
    def thinking_switch(self) -> dict[str, Any]:
        """The variable that turns reasoning on, if the template has it off by default."""
        default = self.render([QUESTION], prompt=True)
        is_closed = default.rstrip().endswith(THINK_CLOSE)
        for name, on, off in _SWITCHES:
            prompt = self.render([QUESTION], prompt=True, variables={name: on})
            if prompt in ("", default) or prompt.rstrip().endswith(THINK_CLOSE):
                continue
            if is_closed or default == self.render([QUESTION], prompt=True, variables={name: off}):
                return {name: on}
        return {}

    @cached_property
    def tool_exchange(self) -> str:
        """The rendering of a question with a tool, a call, and the tool's reply."""
        reply = {"role": "tool", "content": "ReplyProbe", "tool_call_id": "probe0001"}
        return self.render([QUESTION, self._calling_answer, reply], [TOOL])

    @cached_property
    def rendered_reply(self) -> str:
        """A tool's reply with what stands just before it, or nothing if replies are left out."""
        before, found, _ = self.tool_exchange.partition("ReplyProbe")
        return before[-40:] + found if found else ""

    @cached_property
    def after_calls(self) -> str:
        """What the template adds to an answer with calls when a tool's reply follows."""
        calling = self.render([QUESTION, self._calling_answer], [TOOL])
        return self.tool_exchange[len(commonprefix([calling, self.tool_exchange])) :]

    @cached_property
    def call_style(self) -> tuple[str | None, bool] | None:
        """How the template takes tool calls, or None if it renders none.

        Returns the value that stands for empty content beside a call, and whether the arguments
        must be JSON text.
        """
        for style in (("", False), ("", True), (None, False), (None, True)):
            text = self.render([QUESTION, _tool_call_probe(*style)], [TOOL])
            if "call_probe" in text and "value_probe" in text and "{'key'" not in text:
                return style
        return None

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message from which the template reads its reasoning, if any."""
        for key in _REASONING_KEYS:
            thinking = [QUESTION, {**ANSWER, key: "ReasoningProbe"}]
            if "ReasoningProbe" in self.render(thinking, variables=self.thinking_switch):
                return key
        for key in _REASONING_KEYS:  # Gemma 4's earlier templates show it only before a call.
            if "ReasoningProbe" in self._written_answer(
                self._calling_answer | {key: "ReasoningProbe"}
            ):
                return key
        return None

    @cached_property
    def keeps_inline_reasoning(self) -> bool:
        """Whether the template keeps a <think> block that is part of an answer's content."""
        if self.reasoning_tags != THINK_TAGS:
            return False
        inline = {**ANSWER, "content": f"{THINK_OPEN}ReasoningProbe{THINK_CLOSE}AnswerProbe"}
        return "ReasoningProbe" in self.render([QUESTION, inline], variables=self.thinking_switch)

    def render(
        self, messages: list[Any], tools: Any = (), *, prompt: bool = False, variables: Any = None
    ) -> str:
        """Render a probe. Returns an empty string if the template refuses it."""
        try:
            return self.template.render(messages, list(tools), variables, prompt=prompt)
        except DataError:
            return ""


def format_call(call: dict[str, Any], as_text: bool) -> dict[str, Any]:
    """Put a call into OpenAI's form. With `as_text`, its arguments are JSON text."""
    arguments = json.dumps(call["arguments"], ensure_ascii=False) if as_text else call["arguments"]
    prepared = {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
    return prepared | {"id": call["id"]} if "id" in call else prepared


def _tool_call_probe(empty: str | None, as_text: bool) -> dict[str, Any]:
    call = format_call({**_CALL, "id": "probe0001"}, as_text)
    return {"role": "assistant", "content": empty, "tool_calls": [call]}


class Prepared(NamedTuple):
    """A conversation as the arguments of `ChatTemplate.render`."""

    messages: list[dict[str, Any]]
    tools: list[Any]
    variables: dict[str, Any]


class ChatRenderer:
    """Prepares conversations for one chat template, and knows the tokens that end its turns."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        kept: Collection[str] = (),
        image_tag: Sequence[str] = (),
    ) -> None:
        """Probe the template. `kept` are the special tokens that users' text may write."""
        self.template = template
        self.traits = TemplateTraits(template)
        self._image_tag = "".join(image_tag)
        self._shown: set[Any] = set()
        last = self.traits.exchange
        if QUESTION["content"] not in last or ANSWER["content"] not in last:
            raise ConfigError(
                f"The chat template {template.name} does not render a plain question and answer. "
                "Set chat_template to chatml, or to a file that does."
            )
        followed = self.traits.render([QUESTION, ANSWER, QUESTION], prompt=True)
        with_system = self.traits.render([{"role": "system", "content": "SystemProbe"}, QUESTION])
        self._drops_system = bool(with_system) and "SystemProbe" not in with_system
        # Some vocabularies, like DeepSeek's, do not mark their role tokens as special.
        written = last + followed + with_system + "".join(self.traits.reasoning_tags)
        with_tools = _XML_TAG.sub("", self.traits.tool_exchange)
        markers = [
            text
            for text in tokenizer.added_tokens
            if text[0] in "<[" and len(text) > 2 and (text in written or text in with_tools)
        ]
        self.encoder = TextEncoder(tokenizer, [*markers, *image_tag, THINK_OPEN, THINK_CLOSE], kept)

        #: What the template writes after a last answer.
        self.closing = last.rpartition(ANSWER["content"])[2]
        between = followed.partition(ANSWER["content"])[2].partition(QUESTION["content"])[0]
        self.end_of_turn = self._find_end_of_turn(between, tokenizer.stop_ids)
        #: The token that is trained after each answer.
        self.stop_id = tokenizer.stop_ids[0]
        # ERNIE separates turns with its `sep_token`, but generation stops on its end token.
        separators = (tokenizer.named_tokens.get("sep_token"), "<|end_of_sentence|>")
        if self.end_of_turn and self.end_of_turn not in separators:
            self.stop_id = self.encoder.controls[self.end_of_turn].id
        #: The token that is trained after tool calls, if the template closes them with none.
        self.call_stop_id = self.stop_id
        if self.end_of_turn is None:
            # GLM ends an answer with the next turn's role token, and generation stops on those.
            self.stop_id = self._leading_stop(between, tokenizer.stop_ids)
            self.call_stop_id = self._leading_stop(self.traits.after_calls, tokenizer.stop_ids)
        #: The tokens on which generation stops.
        self.stop_ids = {*tokenizer.stop_ids, self.stop_id}

    def prepare(self, conversation: Conversation) -> Prepared:
        """Convert a conversation to what this template takes, with its control tokens quoted."""
        if conversation.tools and not self.traits.shows_tools:
            raise NotRendered("the list of tools")
        variables = self._variables(conversation) if conversation.variables else {}
        messages = []
        for message in conversation.messages:
            messages.append(self._message(message))
            is_named = message.labels and message.role != "tool" and "name" in message.labels
            if is_named and not self.traits.shows_names:
                conversation.notes.unused.append("name (in a message)")
            if message.reasoning and message.trained and self.traits.thinking_switch:
                variables = self._with_thinking(variables, conversation)
        tools = self.encoder.quote(conversation.tools) if conversation.tools else []
        return Prepared(messages, tools, variables)

    def likely_pieces(self, messages: Iterable[Message]) -> Iterator[str]:
        """Guess what the template will write between two control tokens, for plain messages."""
        for message in messages:
            frame = self._frames.get(message.role)
            if frame and not message.reasoning and len(message.content) < _LIKELY_CHARS:
                yield frame[0] + message.content + frame[1]

    def shows(self, number: int, history: Prepared) -> bool:
        """Whether the prompt shows message `number`. The answer is cached by pattern of roles."""
        messages, tools, variables = history
        roles = ((message["role"], "tool_calls" in message) for message in messages)
        pattern = number, bool(tools), *roles
        if variables or pattern not in self._shown:
            marked = [*messages[:number], messages[number] | {"content": "ShownProbe"}]
            prompt = self.template.render(
                marked + messages[number + 1 :], tools, variables, prompt=True
            )
            if variables or "ShownProbe" not in prompt or len(messages) > _REMEMBERED_MESSAGES:
                return "ShownProbe" in prompt
            self._shown.add(pattern)
        return True

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        """Check a row's `chat_template_kwargs`, and return them quoted."""
        for name in conversation.variables:
            if name in RESERVED or name.endswith("_token"):
                raise DataError(f"chat_template_kwargs has {name!r}, which is reserved. Remove it.")
            if name in self.template.names_read:
                continue
            if name in (*IMAGE_SIZES, "preserve_thinking"):  # ms-swift acts on these itself.
                raise DataError(
                    f"chat_template_kwargs has {name!r}, which the template does not read. Remove "
                    "it, or leave the field out with columns=chat_template_kwargs:"
                )
            conversation.notes.unused.append(f"{name} (in chat_template_kwargs)")
        return self.encoder.quote(conversation.variables)

    def _with_thinking(self, variables: dict[str, Any], row: Conversation) -> dict[str, Any]:
        """Turn reasoning on for a row that has some, unless the user has set the switch."""
        [(name, value)] = self.traits.thinking_switch.items()
        if name in variables or name in self.template.variables:
            return variables
        row.notes.remarks.append(
            f"The row has reasoning, so it is rendered with {name}={value}, which is not the "
            "template's default."
        )
        row.notes.thinking_switch = self.traits.thinking_switch
        return variables | self.traits.thinking_switch

    def _think_block(self, message: Message) -> str:
        """The message's reasoning, written inline."""
        if message.typed_reasoning:
            before, _, rest = message.typed_reasoning.partition(THINK_OPEN)
            inside, _, after = rest.rpartition(THINK_CLOSE)
        else:
            before, inside, after = "", f"\n{message.reasoning}\n", "\n\n"
        return f"{before}{THINK_OPEN}{self.encoder.quote(inside)}{THINK_CLOSE}{after}"

    def _message(self, message: Message) -> dict[str, Any]:
        quote = self.encoder.quote
        content = message.content
        if message.role == "system" and self._drops_system:
            raise NotRendered("the system prompt")
        if message.role == "tool":
            if not self.traits.rendered_reply:
                raise NotRendered("tool replies")
            if "<tool_response>" in self.traits.rendered_reply:
                # The template writes these tags itself. Those between several replies stay.
                wrapped = _WRAPPED_REPLY.fullmatch(content)
                content = wrapped[1] if wrapped else content
        elif message.role == "assistant":
            content = self.without_wrapper(content)
        prepared: dict[str, Any] = {"role": message.role, "content": quote(content)}
        if self._image_tag and MARKS.search(content):
            prepared["content"] = self._with_images(prepared["content"])
        if message.labels:
            prepared |= quote(message.labels)
        if message.reasoning or message.typed_reasoning:
            if self.traits.reasoning_key:
                prepared[self.traits.reasoning_key] = quote(message.reasoning)
            elif self.traits.keeps_inline_reasoning:
                prepared["content"] = self._think_block(message) + prepared["content"]
        if message.tool_calls:
            if self.traits.call_style is None:
                raise NotRendered("tool calls")
            empty, as_text = self.traits.call_style
            prepared["content"] = prepared["content"] or empty
            calls = map(quote, message.tool_calls)
            prepared["tool_calls"] = [format_call(call, as_text) for call in calls]
        return prepared

    def without_wrapper(self, answer: str) -> str:
        """Strip the tags that the template puts around an answer, which raw model output has."""
        if not self.traits.wrapper[0]:
            return answer
        opening, closing = (tag.strip() for tag in self.traits.wrapper)
        text = answer.strip()
        if text.startswith(opening) and text.endswith(closing) and text.count(opening) == 1:
            return text.removeprefix(opening).removesuffix(closing).strip("\n")
        return answer

    def _with_images(self, content: str) -> Any:
        """Split content into text and image parts, or write the model's image tag into it.

        The tag is for a template that does not render image parts.
        """
        if self._image_tag not in self.traits.rendered_image:
            return MARKS.sub(lambda _: self._image_tag, content)
        return [
            {"type": "image"} if number % 2 else {"type": "text", "text": part}
            for number, part in enumerate(MARKS.split(content))
            if part
        ]

    def _find_end_of_turn(self, between: str, stop_ids: list[int]) -> str | None:
        """Find the control token that ends a turn. `between` follows an earlier answer."""
        inside = THINK_OPEN, self.traits.wrapper[1].strip()  # Tool calls may follow the wrapper.
        closers = [c for c in self.encoder.controls_in(self.closing) if c not in inside]
        # Phi-3 adds an end-of-text token after the last turn only. That one ends no turn.
        closers = [closer for closer in closers if closer in between] or closers
        stopping = [closer for closer in closers if self.encoder.controls[closer].id in stop_ids]
        if stopping:
            return stopping[0]
        return closers[-1] if closers else None

    def _leading_stop(self, text: str, stop_ids: list[int]) -> int:
        """Return the stop token with which the text begins, or else the model's end token."""
        for control in self.encoder.controls_in(text)[:1]:
            token = self.encoder.controls[control].id
            if text.lstrip().startswith(control) and token in stop_ids:
                return token
        return stop_ids[0]

    @cached_property
    def _frames(self) -> dict[str, list[str]]:
        """For a role, the plain text before and after its content."""
        pieces = self.encoder.pieces(self.traits.exchange)
        return {
            probe["role"]: piece.split(probe["content"])
            for probe in (QUESTION, ANSWER)
            for piece in pieces[1:]
            if probe["content"] in piece and piece.count("Probe") == 1
        }


class NotRendered(DataError):
    """The template has no place for a part of a row."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return (
            f"The chat template ignores {self.what}, so the model would learn from a row with a "
            "part missing. Set chat_template to chatml, which has tools and reasoning, or to a "
            "file."
        )
