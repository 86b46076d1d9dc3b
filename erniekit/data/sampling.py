"""Parsed records to samples that fit in a pack, by the `too_long` policy."""

import bisect
from collections.abc import Callable
from functools import cached_property

from erniekit.config import DataArguments
from erniekit.data.conversation import Conversation, Document, Preference, check_conversation
from erniekit.data.dialect import Dialect
from erniekit.data.encoder import TextEncoder
from erniekit.data.sample import Branch, Piece, Sample, Span, TooLong, common_length
from erniekit.data.template import ChatTemplate
from erniekit.data.tokenizer import Tokenizer
from erniekit.data.turns import MAX_TOKEN_CHARS, leading_branches
from erniekit.data.vocabulary import ID_BYTES, Place, as_ids, as_list

Parsed = Conversation | Preference | Document


class SampleMaker:
    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate | None, settings: DataArguments
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self._settings = settings
        self._limit = settings.max_seq_len

    @cached_property
    def dialect(self) -> Dialect:
        assert self.template is not None
        return Dialect(self.tokenizer, self.template)

    @cached_property
    def encoder(self) -> TextEncoder:
        return self.dialect.encoder if self.template else TextEncoder(self.tokenizer)

    def make(self, parsed: Parsed) -> Sample | None:
        """Return None if the record asks for nothing to be trained. May raise TooLong."""
        if isinstance(parsed, Conversation):
            return self._conversation(parsed)
        if isinstance(parsed, Preference):
            return self._preference(parsed)
        return self._document(parsed) if parsed.prompt is None else self._completion(parsed)

    def _conversation(self, conversation: Conversation) -> Sample | None:
        if not self._select_turns(conversation):
            return None
        branches, complete = leading_branches(conversation, self.dialect, self._limit)
        if complete or (branches and self._settings.too_long == "trim"):
            return Sample([[branch] for branch in branches], trimmed=not complete)

        def pieces(start: int) -> list[Piece] | None:
            branches, complete = leading_branches(
                _from_message(conversation, start), self.dialect, self._limit
            )
            return [[branch] for branch in branches] if complete else None

        last_trained = max(n for n, message in enumerate(conversation.messages) if message.trained)
        return self._without_oldest(conversation, last_trained, pieces)

    def _preference(self, pair: Preference) -> Sample | None:
        if not all(self._select_turns(side) for side in (pair.chosen, pair.rejected)):
            return None

        def pieces(start: int) -> list[Piece] | None:
            piece: Piece = []
            for side, conversation in enumerate((pair.chosen, pair.rejected)):
                branches, complete = leading_branches(
                    _from_message(conversation, start), self.dialect, self._limit
                )
                if not complete:
                    return None
                for branch in branches:
                    shared = common_length(piece[-1].prefix, branch.prefix) if piece else 0
                    piece.append(branch._replace(shared=shared, side=side))
            fits = sum(branch.length - branch.shared for branch in piece) <= self._limit
            return [piece] if fits else None

        if whole := pieces(0):
            return Sample(whole)
        prompt_end = min(
            next(n for n, message in enumerate(side.messages) if message.trained)
            for side in (pair.chosen, pair.rejected)
        )
        return self._without_oldest(pair.chosen, prompt_end, pieces)

    def _select_turns(self, conversation: Conversation) -> bool:
        check_conversation(conversation)
        if self._settings.train_turns == "last":
            answers = [message for message in conversation.messages if message.role == "assistant"]
            for answer in answers[:-1]:
                answer.trained = False
        return any(message.trained for message in conversation.messages)

    def _without_oldest(
        self, conversation: Conversation, end: int, pieces: Callable[[int], list[Piece] | None]
    ) -> Sample:
        """Start at the earliest user turn before `end` from which the rest fits."""
        if self._settings.too_long == "trim_oldest":
            starts = [n for n in range(end) if conversation.messages[n].role == "user"]
            first = bisect.bisect_left(starts, True, key=lambda start: bool(pieces(start)))
            if first < len(starts) and (fitting := pieces(starts[first])):
                return Sample(fitting, trimmed=True)
        raise TooLong

    def _completion(self, document: Document) -> Sample:
        prompt, completion = self.encoder.quote([document.prompt, document.text])
        if len(prompt) + len(completion) > self._limit * MAX_TOKEN_CHARS:
            raise TooLong
        start, end = as_ids(self.tokenizer.document_start), self.tokenizer.stop_ids[0]
        context = start + self.encoder.encode(prompt)
        ids = start + self.encoder.encode(prompt + completion)
        if not ids.startswith(context):
            ids = context + self.encoder.encode(completion, Place.MID_TEXT)
        span = Span(max(1, len(context) // ID_BYTES), len(ids) // ID_BYTES, end)
        if span.end >= self._limit:
            raise TooLong
        return Sample([[Branch(ids + as_ids([end]), [span])]])

    def _document(self, document: Document) -> Sample:
        """Each piece's last label is the next piece's first token, so a split loses no target."""
        ids = as_ids(self.tokenizer.document_start)
        ids += self.encoder.encode(self.encoder.quote(document.text))
        length = len(ids) // ID_BYTES
        ids += as_ids(self.tokenizer.stop_ids[:1])
        pieces = []
        for start in range(0, length, self._limit):
            end = min(start + self._limit, length)
            [following] = as_list(ids[end * ID_BYTES : (end + 1) * ID_BYTES])
            part = ids[start * ID_BYTES : (start + self._limit) * ID_BYTES]
            pieces.append([Branch(part, [Span(1, end - start, following)])])
        return Sample(pieces)


def _from_message(conversation: Conversation, start: int) -> Conversation:
    messages = conversation.messages
    system = [message for message in messages[:start] if message.role == "system"]
    return Conversation(system + messages[start:], conversation.tools)
