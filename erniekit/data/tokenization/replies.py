"""Parse what a model generates into reasoning, content and tool calls, as its template means it."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from erniekit.data.tokenization.renderer import THINK_TAGS, ChatRenderer
from erniekit.data.tokenization.tokenizer import Tokenizer
from erniekit.data.tokenization.tool_call_parser import (
    CallSyntax,
    ToolCallParser,
    learn_call_parser,
)
from erniekit.errors import ConfigError

#: Enough tokens to spell the tag that opens or closes reasoning, and the spacing after it.
PROMPT_TAIL_TOKENS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reply:
    """A model's answer, split into its parts."""

    #: All that follows the reasoning, with tool calls as the model wrote them.
    text: str
    reasoning: str = ""
    #: `text` without the calls.
    content: str = ""
    #: Each has `name` and `arguments`.
    tool_calls: Sequence[dict[str, Any]] = ()

    @classmethod
    def plain(cls, text: str) -> "Reply":
        return cls(text=text, content=text)


class ReplyParser:
    """Parses generated text, whole or while it streams, by the traits of a chat template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        renderer: ChatRenderer | None,
        kept: Collection[str],
        *,
        continues_prompt: bool = False,
    ) -> None:
        """Without a renderer, replies are plain text. `kept` are the special tokens to show.

        With `continues_prompt`, a reply keeps the first space, which SentencePiece would drop.
        """
        self.tokenizer, self.continues_prompt = tokenizer, continues_prompt
        self._renderer = renderer
        self.stop_ids = renderer.stop_ids if renderer else {*tokenizer.stop_ids}
        self.trained_stop_id = renderer.stop_id if renderer else tokenizer.stop_ids[0]
        #: What the template writes between a prompt and its answer.
        self.spacing = renderer.traits.spacing if renderer else ""
        self._calls = learn_call_parser(renderer.traits) if renderer else ToolCallParser()
        self._opening, self._closing = renderer.traits.wrapper if renderer else ("", "")
        self.reasoning_tags = renderer.traits.reasoning_tags if renderer else THINK_TAGS
        self._header, self._header_end = renderer.traits.header if renderer else ("", "")
        tags = "".join(self.reasoning_tags)
        #: What the template writes after an answer, other than its wrapper and hidden tokens.
        self._ending = ""
        example = self._calls.example if self._calls else ""
        if renderer:
            closing = renderer.closing.removeprefix(self._closing)
            example = example.replace(closing.strip() or "\0", "")
            if renderer.end_of_turn:
                trained = closing.partition(renderer.end_of_turn)[0]
            else:
                trained = closing.rstrip()
            pieces = enumerate(renderer.encoder.pieces(trained))
            self._ending = "".join(piece for n, piece in pieces if n % 2 == 0 or piece in tags)
        meaningful = tags + self._header + self._opening + self._closing + example
        #: Special tokens that an answer's text leaves out.
        self.hidden_ids = {
            token.id
            for text, token in tokenizer.added_tokens.items()
            if token.special and text not in meaningful and text not in kept and "all" not in kept
        }

    @property
    def has_template(self) -> bool:
        return self._renderer is not None

    @property
    def around_answer(self) -> tuple[str, str]:
        """What is trained before and after an answer's own text, without hidden tokens."""
        return self._header + self._opening, self._closing + self._ending

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        """How the model writes tool calls, or None if no grammar can write them."""
        if not isinstance(self._calls, ToolCallParser):
            return None
        added = self.tokenizer.added_tokens.items()
        stops = [text for text, token in added if token.id in self.stop_ids]
        if self._renderer and self._renderer.end_of_turn:
            stops.append(self._renderer.end_of_turn)
        hidden = [text for text, token in added if token.id in self.hidden_ids]

        def as_generated(text: str) -> str:
            for stop in stops:
                text = text.partition(stop)[0]
            for token in hidden:
                text = text.replace(token, "")
            return text

        return self._calls.syntax(as_generated)

    @property
    def reads_calls(self) -> bool:
        """Whether tool calls can be parsed from the way in which the template writes them."""
        return self._calls is not None

    def check_parses_tool_calls(self) -> None:
        if not self.reads_calls:
            raise ConfigError(
                "The chat template writes tool calls in a way that cannot be read back. "
                "Set chat_template to chatml, or to a file that writes them as JSON."
            )

    def opens_reasoning(self, prompt: Sequence[int]) -> bool:
        """Whether the prompt ends in a tag like <think>, so that the answer begins in reasoning."""
        ending = self.tokenizer.decode([*prompt[-PROMPT_TAIL_TOKENS:]])
        return bool(self._renderer) and ending.rstrip().endswith(self.reasoning_tags.opening)

    def parse_tokens(self, prompt: Sequence[int], answer: Iterable[int]) -> Reply:
        """Decode and parse the tokens that were generated for a prompt."""
        text = self.tokenizer.decode([token for token in answer if token not in self.hidden_ids])
        return self.read(text, self.opens_reasoning(prompt))

    def read(
        self, text: str, in_reasoning: bool, tools: Sequence[Any] = (), *, is_cut: bool = False
    ) -> Reply:
        """Parse a whole answer. One that `is_cut` off has no calls: the last may lack arguments."""
        reasoning, rest = self._split_reasoning(text, in_reasoning)
        rest = self._unwrapped(rest)
        if is_cut and self._header:  # Its closing is several tokens.
            reasoning = without_partial_marker([self.reasoning_tags.closing], reasoning)
        if is_cut or not self._calls:
            return Reply(text=rest, reasoning=reasoning.strip(), content=rest, tool_calls=[])
        content, calls = self._calls.split(rest, tools)
        return Reply(text=rest, reasoning=reasoning.strip(), content=content, tool_calls=calls)

    def read_partial(self, text: str, in_reasoning: bool) -> Reply:
        """Parse a streaming answer. Each part is a prefix of what `read` will finally give."""
        if not in_reasoning and self.reasoning_tags.opening.startswith(text.lstrip()):
            return Reply(text="")
        reasoning, rest = self._split_reasoning(text, in_reasoning)
        rest = self._unwrapped_so_far(rest)
        content = rest
        if self._calls:
            marker = self._calls.marker
            content = without_partial_marker([marker], rest.partition(marker)[0])
        reasoning = without_partial_marker([self.reasoning_tags.closing], reasoning).strip()
        return Reply(text=rest, reasoning=reasoning, content=content.rstrip())

    def with_reasoning(self, text: str, in_reasoning: bool, *, is_whole: bool) -> str:
        """Return the think block followed by the answer's text, as a terminal shows them."""
        if self.reasoning_tags != THINK_TAGS:
            reply = (self.read if is_whole else self.read_partial)(text, in_reasoning)
            if not reply.reasoning:
                return reply.text
            closing = THINK_TAGS.after if reply.text or is_whole else ""
            return THINK_TAGS.before + reply.reasoning + closing + reply.text
        _, rest = self._split_reasoning(text, in_reasoning)
        think_block = self._without_spacing(text[: len(text) - len(rest)])
        return think_block + (self._unwrapped(rest) if is_whole else self._unwrapped_so_far(rest))

    def answer_start(self, text: str, in_reasoning: bool, *, is_whole: bool) -> int | None:
        """Return where the content begins, after reasoning and tags, or None if not known yet."""
        _, rest = self._split_reasoning(text, in_reasoning)
        if self._header and self._header_end in rest:
            return len(text) - len(rest.partition(self._header_end)[2])
        if self._header and not is_whole:
            return None
        may_open = [self._opening]
        if self._renderer and not in_reasoning and self.reasoning_tags.opening not in text:
            may_open.append(self.reasoning_tags.opening)
        may_become_a_tag = any(tag.startswith(rest.lstrip()) for tag in may_open if tag)
        if not rest or (may_become_a_tag and not is_whole):
            return None
        return len(text) - len(self._after_opening(rest))

    def _without_spacing(self, text: str) -> str:
        """Strip the space that a template such as SmolVLM's puts between prompt and answer."""
        return "" if self.spacing.startswith(text) else text.removeprefix(self.spacing)

    def _split_reasoning(self, text: str, in_reasoning: bool) -> tuple[str, str]:
        tags = self.reasoning_tags
        if not in_reasoning:
            text = self._without_spacing(text)
            if not (self._renderer and text.lstrip().startswith(tags.opening)):
                return "", text
            text = text.partition(tags.opening)[2]
        reasoning, _, rest = text.partition(tags.closing)
        return reasoning, rest.lstrip("\n")

    def _after_opening(self, rest: str) -> str:
        tag = self._opening.rstrip()
        if not (tag and rest.lstrip().startswith(tag)):
            return rest
        return rest.lstrip().removeprefix(tag).removeprefix(self._opening.removeprefix(tag))

    def _unwrapped(self, rest: str) -> str:
        """Strip what the template writes around an answer's content. Calls may follow that."""
        if self._header:
            return self._without_headers(rest, is_whole=True)
        rest = self._after_opening(rest).removesuffix(self._ending)
        tag = self._closing.strip()
        follows = re.escape(self._calls.marker) if self._calls else r"\Z"
        if tag and (closed := re.search(rf"{re.escape(tag)}\s*(?=\Z|{follows})", rest)):
            content = rest[: closed.start()].removesuffix(self._closing.removesuffix(tag))
            calls = rest[closed.end() :].rstrip()
            return f"{content}\n{calls}" if calls else content
        return rest

    def _without_headers(self, rest: str, *, is_whole: bool) -> str:
        """Join the bodies of the messages that follow the reasoning. A call keeps its header."""
        separator, bodies = self.reasoning_tags.closing, []
        header_start = commonprefix([self._header, self.reasoning_tags.before])
        if not is_whole:
            rest = without_partial_marker([separator], rest)
        for message in rest.split(separator):
            header, has_body, body = message.partition(self._header_end)
            if self._calls and self._calls.marker in header and (has_body or is_whole):
                bodies.append(message[header.index(self._calls.marker) :])
            elif has_body:
                bodies.append(body)
            elif is_whole and not message.startswith(header_start):  # It has no header.
                bodies.append(message)
        return "\n".join(filter(None, bodies))

    def _unwrapped_so_far(self, rest: str) -> str:
        if self._header:
            return self._without_headers(rest, is_whole=False)
        if self._opening and self._opening.startswith(rest.lstrip()):
            return ""
        rest, tag = self._after_opening(rest), self._closing.strip()
        if tag and tag in rest:
            rest = rest[: rest.index(tag) + len(tag)]
        return without_partial_marker([*filter(None, (self._closing, tag, self._ending))], rest)


def without_partial_marker(markers: Collection[str], text: str) -> str:
    """Cut off an ending of the text that might grow into one of the markers."""
    end = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker)), end)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, end)
        end = end if start < 0 else start
    return text[:end]
