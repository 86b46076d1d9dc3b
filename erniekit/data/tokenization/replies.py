"""What a model writes, read as its template means it: reasoning, words and tool calls."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from erniekit.data.formats.conversation import THINK_CLOSE, THINK_OPEN
from erniekit.data.tokenization.renderer import ChatRenderer
from erniekit.data.tokenization.tokenizer import Tokenizer
from erniekit.data.tokenization.tool_call_parser import ToolCallParser
from erniekit.errors import ConfigError

# Tokens enough to spell the tag that opens a thought, and the spacing after it.
_ENDING = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reply:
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
    def __init__(
        self, tokenizer: Tokenizer, renderer: ChatRenderer | None, kept: Collection[str]
    ) -> None:
        """Without a dialect, the model continues plain text. `kept` are special tokens to show."""
        self.tokenizer, self._renderer = tokenizer, renderer
        self.stop_ids = renderer.stop_ids if renderer else {*tokenizer.stop_ids}
        self._calls = ToolCallParser.of(renderer.traits) if renderer else ToolCallParser()
        self._opening, self._closing = renderer.traits.wrapper if renderer else ("", "")
        #: What the template writes after an answer, other than its wrapper and special tokens.
        self._ending = ""
        example = self._calls.example if self._calls else ""
        if renderer:
            closing = renderer.closing.removeprefix(self._closing)
            example = example.replace(closing.strip() or "\0", "")
            trained = (
                closing.partition(renderer.end_of_turn)[0]
                if renderer.end_of_turn
                else closing.rstrip()
            )
            self._ending = "".join(renderer.encoder.pieces(trained)[::2])
        meaningful = THINK_OPEN + THINK_CLOSE + self._opening + self._closing + example
        #: Special tokens that an answer's text leaves out.
        self.hidden_ids = {
            token.id
            for text, token in tokenizer.added_tokens.items()
            if token.special and text not in meaningful and text not in kept and "all" not in kept
        }

    @property
    def reads_calls(self) -> bool:
        return self._calls is not None

    def check_reads_calls(self) -> None:
        if not self.reads_calls:
            raise ConfigError(
                "The chat template writes tool calls in a way that cannot be read back. "
                "Set chat_template to chatml, or to a file that writes them as JSON."
            )

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        ending = self.tokenizer.decode([*prompt[-_ENDING:]])
        return bool(self._renderer) and ending.rstrip().endswith(THINK_OPEN)

    def of_tokens(self, prompt: Sequence[int], answer: Iterable[int]) -> Reply:
        text = self.tokenizer.decode([token for token in answer if token not in self.hidden_ids])
        return self.read(text, self.opens_thought(prompt))

    def read(
        self, text: str, in_thought: bool, tools: Sequence[Any] = (), *, is_cut: bool = False
    ) -> Reply:
        """An answer that `is_cut` off has no calls, since the last may lack arguments."""
        reasoning, rest = self._thought_and_rest(text, in_thought)
        rest = self._unwrapped(rest)
        words, calls = self._calls.split(rest, tools) if self._calls and not is_cut else (rest, [])
        return Reply(text=rest, reasoning=reasoning.strip(), content=words, tool_calls=calls)

    def read_so_far(self, text: str, in_thought: bool) -> Reply:
        """Each part is a start of what `read` will give, however the text goes on."""
        if not in_thought and THINK_OPEN.startswith(text.lstrip()):
            return Reply(text="")
        reasoning, rest = self._thought_and_rest(text, in_thought)
        rest = self._unwrapped_so_far(rest)
        markers = [self._calls.marker] if self._calls else []
        words = before_a_start_of(markers, rest.partition(markers[0])[0] if markers else rest)
        reasoning = before_a_start_of([THINK_CLOSE], reasoning).strip()
        return Reply(text=rest, reasoning=reasoning, content=words.rstrip())

    def with_reasoning(self, text: str, in_thought: bool, *, is_whole: bool) -> str:
        """The answer's text behind its think block, as a terminal shows them."""
        _, rest = self._thought_and_rest(text, in_thought)
        thought = self._without_spacing(text[: len(text) - len(rest)])
        return thought + (self._unwrapped if is_whole else self._unwrapped_so_far)(rest)

    def answer_start(self, text: str, in_thought: bool, *, is_whole: bool) -> int | None:
        """Where the words begin, after reasoning and opening tags. None while that is not known."""
        _, rest = self._thought_and_rest(text, in_thought)
        may_open = [self._opening]
        if self._renderer and not in_thought and THINK_OPEN not in text:
            may_open.append(THINK_OPEN)
        may_become_a_tag = any(tag.startswith(rest.lstrip()) for tag in may_open if tag)
        if not rest or (may_become_a_tag and not is_whole):
            return None
        return len(text) - len(self._after_opening(rest))

    def _without_spacing(self, text: str) -> str:
        """SmolVLM's answers begin with the space that its template puts after the prompt."""
        spacing = self._renderer.traits.spacing if self._renderer else ""
        return "" if spacing.startswith(text) else text.removeprefix(spacing)

    def _thought_and_rest(self, text: str, in_thought: bool) -> tuple[str, str]:
        if not in_thought:
            text = self._without_spacing(text)
            if not (self._renderer and text.lstrip().startswith(THINK_OPEN)):
                return "", text
            text = text.partition(THINK_OPEN)[2]
        reasoning, _, rest = text.partition(THINK_CLOSE)
        return reasoning, rest.lstrip("\n")

    def _after_opening(self, rest: str) -> str:
        tag = self._opening.rstrip()
        if not (tag and rest.lstrip().startswith(tag)):
            return rest
        return rest.lstrip().removeprefix(tag).removeprefix(self._opening.removeprefix(tag))

    def _unwrapped(self, rest: str) -> str:
        """Without what the template writes around an answer's words. Calls may follow those."""
        rest, tag = self._after_opening(rest).removesuffix(self._ending), self._closing.strip()
        follows = re.escape(self._calls.marker) if self._calls else r"\Z"
        if tag and (closed := re.search(rf"{re.escape(tag)}\s*(?=\Z|{follows})", rest)):
            words = rest[: closed.start()].removesuffix(self._closing.removesuffix(tag))
            calls = rest[closed.end() :].rstrip()
            return f"{words}\n{calls}" if calls else words
        return rest

    def _unwrapped_so_far(self, rest: str) -> str:
        if self._opening and self._opening.startswith(rest.lstrip()):
            return ""
        rest, tag = self._after_opening(rest), self._closing.strip()
        if tag and tag in rest:
            rest = rest[: rest.index(tag) + len(tag)]
        return before_a_start_of([*filter(None, (self._closing, tag, self._ending))], rest)


def before_a_start_of(words: Collection[str], text: str) -> str:
    """Without an ending that might grow into one of these."""
    end = len(text)
    for word in words:
        start = text.find(word[0], max(0, len(text) - len(word)), end)
        while start >= 0 and not word.startswith(text[start:]):
            start = text.find(word[0], start + 1, end)
        end = end if start < 0 else start
    return text[:end]
