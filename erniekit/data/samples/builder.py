"""Parsed records to samples that fit in a pack, by the `too_long` policy."""

import bisect
import itertools
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace

from erniekit.config import DataArguments
from erniekit.data.formats.conversation import (
    Conversation,
    Document,
    Message,
    Preference,
    check_conversation,
    conversations_in,
)
from erniekit.data.formats.fields import no_media
from erniekit.data.formats.images import TAG, numbers_in
from erniekit.data.processor import Processor
from erniekit.data.samples.loss_masks import MAX_TOKEN_CHARS, leading_branches
from erniekit.data.samples.sample import Branch, Piece, Sample, Span, TooLong, common_length
from erniekit.data.tokenization.vocabulary import ID_BYTES, Place, as_ids, as_list
from erniekit.errors import DataError

Parsed = Conversation | Preference | Document


class SampleBuilder:
    """Tokenises parsed records with a model's `Processor`, and fits them into `max_seq_len`."""

    def __init__(self, processor: Processor, settings: DataArguments) -> None:
        self._processor = processor
        self._settings = settings
        self._limit = settings.max_seq_len

    def expect(self, rows: Iterable[Parsed]) -> None:
        """These rows are about to be made."""
        if self._processor.template:
            talks = [talk for row in rows for talk in conversations_in(row)]
            messages = itertools.chain.from_iterable(talk.messages for talk in talks)
            self._processor.encoder.expect(self._processor.renderer.likely_pieces(messages))
            if self._processor.image_inputs:
                self._processor.image_inputs.expect(talks)

    def make(self, parsed: Parsed) -> Sample | None:
        """Return None if the record asks for nothing to be trained. May raise TooLong."""
        self._processor.encoder.quoted.clear()
        if isinstance(parsed, Preference):
            sample = self._in_one_piece({0: parsed.chosen, 1: parsed.rejected})
            sample = sample and sample._replace(value=parsed.gap)
        elif isinstance(parsed, Conversation) and parsed.is_good is not None:
            sample = self._in_one_piece({int(not parsed.is_good): parsed})
        elif isinstance(parsed, Conversation):
            sample = self._conversation(self._checked(parsed))
        elif not parsed.trained:
            return None
        else:
            sample = self._document(parsed) if parsed.prompt is None else self._completion(parsed)
        parsed.notes.remarks += [
            f"The row spells the special token {token}, which is read as plain text. To have it "
            f"read as that token, add {shlex.quote(f'keep_special_tokens={token}')}"
            for token in self._processor.encoder.quoted
            if not (self._processor.image_inputs and token == TAG)
        ]
        return sample

    def _checked(self, conversation: Conversation) -> Conversation:
        if conversation.images and not self._processor.image_inputs:
            raise DataError(f"{no_media('images')} Remove the row.")
        if self._settings.system and conversation.messages:
            check_conversation(conversation)  # An opening greeting is known by its being first.
        return self._processor.with_system(conversation)

    def _conversation(self, conversation: Conversation) -> Sample | None:
        if not self._select_turns(conversation):
            return None
        branches, needed = leading_branches(
            conversation, self._processor.renderer, self._limit, self._processor.image_inputs
        )
        if not needed or (branches and self._settings.too_long == "trim"):
            return Sample([[branch] for branch in branches], trimmed=bool(needed))

        def pieces(start: int) -> list[Piece]:
            return [[branch] for branch in self._all_branches(conversation, start)]

        last_trained = max(n for n, message in enumerate(conversation.messages) if message.trained)
        return self._without_oldest(conversation.messages[:last_trained], pieces, TooLong(needed))

    def _in_one_piece(self, given: dict[int, Conversation]) -> Sample | None:
        """By side. These losses need each answer's whole score at once."""
        sides = {side: self._checked(conversation) for side, conversation in given.items()}
        if not all(map(self._select_turns, sides.values())):
            return None

        def pieces(start: int) -> list[Piece]:
            piece: Piece = []
            for side, conversation in sides.items():
                for branch in self._all_branches(conversation, start):
                    shared = common_length(piece[-1].prefix, branch.prefix) if piece else 0
                    piece.append(branch._replace(shared=shared, side=side))
            if (size := sum(branch.length - branch.shared for branch in piece)) > self._limit:
                raise TooLong(size)
            return [piece]

        try:
            return Sample(pieces(0))
        except TooLong as error:
            prompt_end = min(
                next(n for n, message in enumerate(side.messages) if message.trained)
                for side in sides.values()
            )
            return self._without_oldest(sides[min(sides)].messages[:prompt_end], pieces, error)

    def _all_branches(self, conversation: Conversation, start: int) -> list[Branch]:
        """For the system prompt and the messages from `start` on."""
        messages = conversation.messages
        system = [message for message in messages[:start] if message.role == "system"]
        rest = replace(conversation, messages=system + messages[start:])
        branches, needed = leading_branches(
            rest, self._processor.renderer, self._limit, self._processor.image_inputs
        )
        if needed:
            raise TooLong(needed)
        return branches

    def _select_turns(self, conversation: Conversation) -> bool:
        check_conversation(conversation)
        if self._settings.train_turns == "last":
            answers = [message for message in conversation.messages if message.role == "assistant"]
            for answer in answers[:-1]:
                answer.trained = False
        is_trained = any(message.trained for message in conversation.messages)
        if is_trained and not conversation.messages[-1].trained:
            remark = "The messages after the row's last trained answer are not used."
            conversation.notes.remarks.append(remark)
        return is_trained

    def _without_oldest(
        self, history: list[Message], pieces: Callable[[int], list[Piece]], error: TooLong
    ) -> Sample:
        """Start at the earliest user turn of `history` from which the rest fits."""

        def fits(start: int) -> bool:
            try:
                return bool(pieces(start))
            except TooLong:
                return False

        if self._settings.too_long == "trim_oldest":
            # Later turns are about the image, so a turn that has one is never left out.
            end = next(
                (n for n, one in enumerate(history) if numbers_in(one.content)), len(history)
            )
            starts = [n for n, message in enumerate(history[: end + 1]) if message.role == "user"]
            if (first := bisect.bisect_left(starts, True, key=fits)) < len(starts):
                return Sample(pieces(starts[first]), trimmed=True)
        raise error

    def _completion(self, document: Document) -> Sample:
        prompt, completion = self._processor.encoder.quote([document.prompt, document.text])
        if len(prompt) + len(completion) > self._limit * MAX_TOKEN_CHARS:
            raise TooLong(self._limit + 1)
        start, end = (
            as_ids(self._processor.tokenizer.document_start),
            self._processor.tokenizer.stop_ids[0],
        )
        context = start + self._processor.encoder.encode(prompt)
        ids = start + self._processor.encoder.encode(prompt + completion)
        if not ids.startswith(context):
            ids = context + self._processor.encoder.encode(completion, Place.MID_TEXT)
        span = Span(max(1, len(context) // ID_BYTES), len(ids) // ID_BYTES, end)
        if span.end >= self._limit:
            raise TooLong(span.end + 1)
        return Sample([[Branch(ids + as_ids([end]), [span])]])

    def _document(self, document: Document) -> Sample:
        """Each piece's last label is the next piece's first token, so a split loses no target."""
        ids = as_ids(self._processor.tokenizer.document_start)
        ids += self._processor.encoder.encode(self._processor.encoder.quote(document.text))
        length = len(ids) // ID_BYTES
        ids += as_ids(self._processor.tokenizer.stop_ids[:1])
        pieces = []
        for start in range(0, length, self._limit):
            end = min(start + self._limit, length)
            [following] = as_list(ids[end * ID_BYTES : (end + 1) * ID_BYTES])
            part = ids[start * ID_BYTES : (start + self._limit) * ID_BYTES]
            pieces.append([Branch(part, [Span(1, end - start, following)])])
        return Sample(pieces)
