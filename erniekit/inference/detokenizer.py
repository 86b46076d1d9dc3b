"""An answer's text, decoded token by token and only when it is asked for. Needs no Paddle."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from erniekit.data.tokenization.replies import PROMPT_TAIL_TOKENS, ReplyParser


class Detokenizer:
    """Decodes one answer incrementally, and ends it at a stop string."""

    def __init__(self, parser: ReplyParser, prompt: NDArray[Any], stop: Sequence[str]) -> None:
        self._parser, self._stop = parser, stop
        self._prompt_tail = prompt[-PROMPT_TAIL_TOKENS:].tolist()
        #: The answer's tokens, without its stop token.
        self.token_ids: list[int] = []
        self._is_whole = False
        self._text = ""
        #: For each decoded token, the length of the text with it.
        self._ends: list[int] = []
        self._answer_start: int | None = None
        #: The tokens without hidden special ones. `_text` has those before `_read_offset`.
        self._visible_ids: list[int] = self._prompt_tail[:] if parser.continues_prompt else []
        self._prefix_offset, self._read_offset = 0, len(self._visible_ids)
        #: No stop string ends within this many characters.
        self._checked = 0

    @cached_property
    def starts_in_reasoning(self) -> bool:
        return self._parser.opens_reasoning(self._prompt_tail)

    def end(self) -> None:
        """Declare that no token follows, so that an unfinished character is given up."""
        self._is_whole = True

    @property
    def text(self) -> str:
        """All text so far, with the reasoning."""
        for token in self.token_ids[len(self._ends) :]:
            if token not in self._parser.hidden_ids:
                self._visible_ids.append(token)
                self._decode(is_last=False)
            self._ends.append(len(self._text))
        if self._is_whole and self._read_offset < len(self._visible_ids):
            self._decode(is_last=True)
        return self._text

    def text_offset(self, token_number: int) -> int:
        """Return how many characters come before a token."""
        length = len(self.text)
        return min(length, self._ends[token_number - 1]) if token_number else 0

    def answer_start(self) -> int | None:
        """Return where the answer begins in `text`, after any reasoning, or None before it has."""
        if self._answer_start is None:
            self._answer_start = self._parser.answer_start(
                self.text, self.starts_in_reasoning, is_whole=self._is_whole
            )
        return self._answer_start

    def first_answer_token(self) -> int | None:
        """Return the number of the token in which the answer begins, or None before it has."""
        start = self.answer_start()
        if not start:
            return start
        reaching = bisect_left(self._ends, start)
        return reaching + 1 if self._ends[reaching : reaching + 1] == [start] else reaching

    def cut_at_stop_string(self) -> bool:
        """Cut the text at its first stop string, if it has one. Reasoning is not searched."""
        if not self._stop or (start := self.answer_start()) is None:
            return False
        text, checked = self.text, self._checked
        self._checked = len(text)
        ends = (text.find(stop, max(start, checked - len(stop))) for stop in self._stop)
        found = [end for end in ends if end >= 0]
        if found:
            self._text, self._read_offset = text[: min(found)], len(self._visible_ids)
        return bool(found)

    def _decode(self, *, is_last: bool) -> None:
        """A character may take several tokens, and a token's spacing depends on the one before."""
        decode = self._parser.tokenizer.decode
        before = decode(self._visible_ids[self._prefix_offset : self._read_offset])
        after = decode(self._visible_ids[self._prefix_offset :])
        if is_last or (len(after) > len(before) and not after.endswith("\ufffd")):
            self._text += after[len(before) :]
            self._prefix_offset, self._read_offset = self._read_offset, len(self._visible_ids)
