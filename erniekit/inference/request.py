"""A generation request and its sampling parameters. Needs no Paddle."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

from erniekit.config.validators import Amount, Count, Section, Whole
from erniekit.data.images.placeholders import ImageSpan, to_model_tokens, trim_to_whole_images
from erniekit.data.tokenization.replies import Reply, ReplyParser, without_partial_marker
from erniekit.errors import NotFinite

_StopString = Annotated[str, Field(min_length=1, max_length=1000)]


def _stop_strings(given: Any) -> Any:
    """Accept one string or a list. Drop empty ones, which clients send to mean none."""
    listed = [given] if isinstance(given, str) else given
    return [s for s in listed if s != ""] if isinstance(listed, list | tuple) else listed


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid", defer_build=True))
class SamplingParams(Section):
    """How an answer's tokens are sampled, and where it ends."""

    max_new_tokens: Count = 512
    #: At 0, always the likeliest token.
    temperature: Amount = 0.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    #: 0 means all.
    top_k: Whole = 0
    #: With None, each answer is sampled differently.
    seed: int | None = None
    stop: Annotated[
        tuple[_StopString, ...], Field(max_length=64), BeforeValidator(_stop_strings)
    ] = ()

    def generator(self, number: int = 0) -> np.random.Generator:
        """Make the random generator of one request, so that no token depends on the batch."""
        return np.random.default_rng(None if self.seed is None else [self.seed % (1 << 64), number])

    def sample(self, logits: NDArray[Any], random: np.random.Generator) -> int:
        """Sample a token id from one position's logits."""
        if not self.temperature:
            return int(logits.argmax())
        with np.errstate(over="ignore"):  # A tiny temperature is greedy.
            weights = np.exp((logits - logits.max()).astype(np.float64) / self.temperature)
        if self.top_k or self.top_p < 1:
            ranked = np.sort(weights)[::-1][: self.top_k or None]
            cumulative = np.cumsum(ranked)
            weights[weights < ranked[np.searchsorted(cumulative, self.top_p * cumulative[-1])]] = 0
        # The Gumbel-max trick. Rounding can then only swap two tokens that tie.
        return int((weights / random.standard_exponential(len(weights))).argmax())


class GenerationRequest:
    """A prompt, the answer that has been generated for it so far, and its KV cache slots."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: SamplingParams,
        reply_parser: ReplyParser,
        number: int = 0,
        tools: Sequence[Any] = (),
        images: Sequence[ImageSpan] = (),
    ) -> None:
        """`number` identifies a request in its job, and varies the sampling under one seed."""
        self.number, self.prompt_length = number, len(prompt)
        self.tools, self.images = tools, images
        #: The prompt, with its images' hash tokens, and then the answer without its stop token.
        self.ids = np.array(prompt, np.int64)
        #: The KV cache slots of the leading `ids`.
        self.slots = np.empty(0, np.int64)
        #: Slots that are set aside for its next tokens.
        self.spare_slots = self.slots
        #: Once it has ended: `stop`, `length`, or `error` for logits that are not finite.
        self.finish_reason: str | None = None
        #: How many tokens were sampled, with the stop token.
        self.num_sampled = 0
        self._sampling, self._random = sampling, sampling.generator(number)
        self._reply_parser = reply_parser
        self._starts_in_reasoning = reply_parser.opens_reasoning(prompt)
        self._text = ""
        #: Where the answer begins in `_text`, after any reasoning. Stop strings count from there.
        self._answer_start: int | None = None
        #: The answer's tokens without hidden special ones. `_text` has those before `_read_offset`.
        self._visible_ids: list[int] = []
        self._prefix_offset = self._read_offset = 0

    @property
    def max_new_slots(self) -> int:
        """The most KV cache slots that it may still need."""
        return self.prompt_length + self._sampling.max_new_tokens - 1 - len(self.slots)

    def shared_prefix_slots(self, ids: NDArray[Any]) -> NDArray[np.int64]:
        """Return its slots for the prefix that it shares with `ids`, for prefix caching."""
        length = min(len(ids), len(self.slots))
        common = int(np.append(self.ids[:length] == ids[:length], False).argmin())
        return self.slots[: trim_to_whole_images(ids, common) if common < length else common]

    def model_inputs(self, part: slice) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the model's input for a part of it: ids, and one or three rows of positions."""
        if not self.images:
            return self.ids[part], np.arange(part.start, part.stop)[None]
        ids, positions = to_model_tokens(self.ids, self.images)
        axes = 3 if self.images[0].resized.processor.uses_mrope else 1
        return ids[part], positions[:axes, part]

    def sample_next(self, logits: NDArray[Any]) -> None:
        """Sample the next token, and set `finish_reason` if the answer ends with it."""
        if not np.isfinite(logits).all():
            self.finish_reason = "error"
            return
        checked = len(self._text)
        token = self._sampling.sample(logits, self._random)
        self.num_sampled += 1
        if token in self._reply_parser.stop_ids:
            self.finish_reason = "stop"
        else:
            self.ids = np.append(self.ids, token)
            if token not in self._reply_parser.hidden_ids:
                self._visible_ids.append(token)
            if self.num_sampled == self._sampling.max_new_tokens:
                self.finish_reason = "length"
        self._decode()
        if self._sampling.stop:
            self._check_stop_strings(checked)

    def text_with_reasoning(self) -> str:
        """Return the text so far with its reasoning, without what may begin a stop string."""
        is_whole = bool(self.finish_reason)
        return self._reply_parser.with_reasoning(
            self._stable_text(), self._starts_in_reasoning, is_whole=is_whole
        )

    def reply(self) -> Reply:
        """Parse the answer so far. Until it ends, this leaves out what later tokens may change."""
        if self.finish_reason:
            is_cut = self.finish_reason == "length"
            return self._reply_parser.read(
                self._stable_text(), self._starts_in_reasoning, self.tools, is_cut=is_cut
            )
        return self._reply_parser.read_partial(self._stable_text(), self._starts_in_reasoning)

    def _stable_text(self) -> str:
        """Return the text that no stop string can cut off any more."""
        if self.finish_reason == "error":
            raise NotFinite
        return without_partial_marker(() if self.finish_reason else self._sampling.stop, self._text)

    def _check_stop_strings(self, checked: int) -> None:
        """End the answer at its first stop string. The first `checked` characters have none."""
        start = self._answer_start
        if start is None:
            checked = 0
            is_whole = bool(self.finish_reason)
            start = self._reply_parser.answer_start(
                self._text, self._starts_in_reasoning, is_whole=is_whole
            )
            self._answer_start = start
        if start is None:
            return
        stops = self._sampling.stop
        ends = (self._text.find(stop, max(start, checked - len(stop))) for stop in stops)
        if found := [end for end in ends if end >= 0]:
            self._text, self.finish_reason = self._text[: min(found)], "stop"

    def _decode(self) -> None:
        """Detokenize incrementally.

        A character may take several tokens, and a token's spacing depends on the one before.
        """
        decode = self._reply_parser.tokenizer.decode
        before = decode(self._visible_ids[self._prefix_offset : self._read_offset])
        after = decode(self._visible_ids[self._prefix_offset :])
        if self.finish_reason or (len(after) > len(before) and not after.endswith("\ufffd")):
            self._text += after[len(before) :]
            self._prefix_offset, self._read_offset = self._read_offset, len(self._visible_ids)
