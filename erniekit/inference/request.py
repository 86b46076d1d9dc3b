"""A generation request and its sampling parameters. Needs no Paddle."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

from erniekit.config.validators import Amount, Count, Section, Whole
from erniekit.data.images.placeholders import ImageSpan, revealed, whole_part
from erniekit.data.tokenization.replies import Reply, ReplyParser, before_a_start_of
from erniekit.errors import NotFinite

_StopString = Annotated[str, Field(min_length=1, max_length=1000)]


def _stop_strings(given: Any) -> Any:
    """Clients send an empty one for none."""
    listed = [given] if isinstance(given, str) else given
    return [one for one in listed if one != ""] if isinstance(listed, list | tuple) else listed


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid", defer_build=True))
class SamplingParams(Section):
    """How an answer is drawn, and where it ends. Needs no Paddle."""

    max_new_tokens: Count = 512
    #: At 0, always the likeliest token.
    temperature: Amount = 0.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    #: 0 means all.
    top_k: Whole = 0
    #: None draws anew each time.
    seed: int | None = None
    stop: Annotated[
        tuple[_StopString, ...],
        Field(max_length=64),
        BeforeValidator(_stop_strings),
    ] = ()

    def generator(self, row: int = 0) -> np.random.Generator:
        """Each answer has its own, so that no draw depends on the batch."""
        return np.random.default_rng(None if self.seed is None else [self.seed % (1 << 64), row])

    def draw(self, logits: NDArray[Any], random: np.random.Generator) -> int:
        if not self.temperature:
            return int(logits.argmax())
        with np.errstate(over="ignore"):  # A tiny temperature is greedy.
            weights = np.exp((logits - logits.max()).astype(np.float64) / self.temperature)
        if self.top_k or self.top_p < 1:
            ranked = np.sort(weights)[::-1][: self.top_k or None]
            running = np.cumsum(ranked)
            weights[weights < ranked[np.searchsorted(running, self.top_p * running[-1])]] = 0
        # The first to arrive, in a race at these rates. Rounding can then only swap two that tie.
        return int((weights / random.standard_exponential(len(weights))).argmax())


class GenerationRequest:
    """One prompt on its way to an answer. Needs no Paddle."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: SamplingParams,
        form: ReplyParser,
        number: int = 0,
        tools: Sequence[Any] = (),
        images: Sequence[ImageSpan] = (),
    ) -> None:
        """`number` tells the rows of one job apart, and gives each other draws from one seed."""
        self.number, self.prompt_length, self.tools = number, len(prompt), tools
        self.images = images
        #: The prompt, with its images' stamps, and then the answer without its stop token.
        self.ids = np.array(prompt, np.int64)
        #: Where the cache has the leading `ids`.
        self.slots = np.empty(0, np.int64)
        #: Slots that are set aside for its next tokens.
        self.spare = self.slots
        #: Once it has ended: `stop`, `length`, or `error` for logits that are not finite.
        self.finish_reason: str | None = None
        #: Tokens that were drawn, the stop token among them.
        self.drawn = 0
        self._sampling, self._form, self._random = sampling, form, sampling.generator(number)
        self._begins_in_thought = form.opens_thought(prompt)
        self._text = ""
        #: Where the answer begins in that, once its reasoning is over. Only there do stops count.
        self._answer_start: int | None = None
        #: The answer's tokens that are shown. The text has those before `_decoded`.
        self._shown: list[int] = []
        self._context = self._decoded = 0

    @property
    def to_come(self) -> int:
        """How many more slots it may need."""
        return self.prompt_length + self._sampling.max_new_tokens - 1 - len(self.slots)

    def slots_of(self, ids: NDArray[Any]) -> NDArray[np.int64]:
        """Its slots for as much as it has in common with the start of `ids`."""
        length = min(len(ids), len(self.slots))
        common = int(np.append(self.ids[:length] == ids[:length], False).argmin())
        return self.slots[: whole_part(ids, common) if common < length else common]

    def given(self, part: slice) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """What the model takes for a part of it: ids, and one row of positions or three."""
        if not self.images:
            return self.ids[part], np.arange(part.start, part.stop)[None]
        ids, positions = revealed(self.ids, self.images)
        axes = 3 if self.images[0].view.processor.has_three_positions else 1
        return ids[part], positions[:axes, part]

    def draw(self, logits: NDArray[Any]) -> None:
        if not np.isfinite(logits).all():
            self.finish_reason = "error"
            return
        token, checked = self._sampling.draw(logits, self._random), len(self._text)
        self.drawn += 1
        if token in self._form.stop_ids:
            self.finish_reason = "stop"
        else:
            self.ids = np.append(self.ids, token)
            self._shown += [token] * (token not in self._form.hidden_ids)
            if self.drawn == self._sampling.max_new_tokens:
                self.finish_reason = "length"
        self._decode()
        if self._sampling.stop:
            self._end_at_a_stop(checked)

    def written(self) -> str:
        """All of its text. Until the end, this leaves out what may begin a stop string."""
        is_whole = bool(self.finish_reason)
        return self._form.with_reasoning(
            self._settled(), self._begins_in_thought, is_whole=is_whole
        )

    def reply(self) -> Reply:
        """So far. Until the end, this leaves out what later tokens might change."""
        if self.finish_reason:
            is_cut = self.finish_reason == "length"
            return self._form.read(
                self._settled(), self._begins_in_thought, self.tools, is_cut=is_cut
            )
        return self._form.read_so_far(self._settled(), self._begins_in_thought)

    def _settled(self) -> str:
        if self.finish_reason == "error":
            raise NotFinite
        return before_a_start_of(() if self.finish_reason else self._sampling.stop, self._text)

    def _end_at_a_stop(self, checked: int) -> None:
        """The text's first `checked` characters were there before the last token."""
        if (start := self._answer_start) is None:
            is_whole, checked = bool(self.finish_reason), 0
            start = self._form.answer_start(self._text, self._begins_in_thought, is_whole=is_whole)
            self._answer_start = start
        if start is None:
            return
        stops = self._sampling.stop
        ends = (self._text.find(stop, max(start, checked - len(stop))) for stop in stops)
        if found := [end for end in ends if end >= 0]:
            self._text, self.finish_reason = self._text[: min(found)], "stop"

    def _decode(self) -> None:
        """A character may take several tokens, and a token's spacing depends on the one before."""
        decode = self._form.tokenizer.decode
        before = decode(self._shown[self._context : self._decoded])
        after = decode(self._shown[self._context :])
        if self.finish_reason or (len(after) > len(before) and not after.endswith("\ufffd")):
            self._text += after[len(before) :]
            self._context, self._decoded = self._decoded, len(self._shown)
