"""Rendered text to ids, such that only the template can write a control token."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from erniekit.data.rows.thinking import THINK_CLOSE, THINK_OPEN
from erniekit.data.text.long_text import PART_CHARS, encode_in_parts
from erniekit.data.text.stand_in import StandIn, with_stand_in
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.data.text.vocabulary import Ids, JsonVocabulary, Place, PlainEncoder, as_ids
from erniekit.errors import ConfigError
from erniekit.messages import did_you_mean

#: Follows each character of a control token that a user's text quotes, which hides it from the
#: template and from us. Half a surrogate pair: no valid record contains one.
QUOTE_MARK = "\ud800"


class _Memo(dict[str, Ids]):
    def __init__(self, encode: Callable[[str], Ids]) -> None:
        self._encode = encode

    def __missing__(self, text: str) -> Ids:
        self[text] = ids = self._encode(text)
        return ids


class TextEncoder:
    """Encodes the text between control tokens piece by piece, as the tokenizer itself does.

    Pieces are remembered, so each turn's rendering of the same history is tokenised once.
    """

    def __init__(
        self, tokenizer: Tokenizer, markers: Iterable[str] = (), kept: Collection[str] = ()
    ) -> None:
        """Control tokens are the special ones, and the added ones among `markers`.

        Users' text may write those that are `kept`, or all if that has the word `all`.
        """
        added = tokenizer.added_tokens
        wanted = set(markers)
        # These are ordinary tokens, which any text may write. They only have to be matched here.
        ordinary = tokenizer.side_tokens - wanted
        self.controls = {
            text: token
            for text, token in added.items()
            if token.special or text in wanted or text in ordinary
        }
        self._vocabulary = tokenizer.vocabulary
        self._plain: dict[Place, PlainEncoder] = {}
        self._memos = {place: _Memo(self._piece_encoder(place)) for place in Place}
        self._start = self._memos[Place.START].__getitem__
        self._inner = self._memos[Place.AFTER_CONTROL].__getitem__

        longest_first = sorted(self.controls, key=len, reverse=True)
        if strangers := [text for text in kept if text != "all" and text not in added]:
            raise ConfigError(
                f"keep_special_tokens: {tokenizer.name} has no token {strangers[0]!r}."
                + (did_you_mean(strangers[0], self.controls) or " Name its own, or write all.")
            )
        written = self.controls.keys() if "all" in kept else {*kept, *ordinary}
        hidden = [text for text in longest_first if text not in written]
        hidden += ({THINK_OPEN, THINK_CLOSE} & wanted) - self.controls.keys()
        #: The control tokens that `quote` has met. Its caller empties this.
        self.quoted: dict[str, None] = {}
        self._quotable = re.compile("|".join(map(re.escape, hidden)) or "(?!)")
        self._any_control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)").search
        spellings = [
            r"(?:(?<!\s)\s+)?" * self.controls[text].lstrip
            + re.escape(text)
            + f"(?!{QUOTE_MARK})"
            + r"\s*" * self.controls[text].rstrip
            for text in longest_first
        ]
        #: Splits text into plain pieces and control tokens, in turn.
        self.pieces = re.compile(f"({'|'.join(spellings) or '(?!)'})").split

    def quote(self, value: Any) -> Any:
        """Mark the control tokens in a user's text, or in any JSON value, as plain text."""
        if isinstance(value, str):
            return self._quotable.sub(self._marked, value)
        if isinstance(value, dict):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        return [self.quote(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, text: str, place: Place = Place.START) -> Ids:
        first, *rest = self.pieces(text)
        return (self._memos[place][first] if first else b"") + b"".join(map(self._inner, rest))

    def encode_with_and_without(self, text: str, more: str) -> tuple[Ids, Ids]:
        """As `encode(text + more)` and `encode(text)`, which agree up to its last control token."""
        first, *rest = self.pieces(text)
        if not rest:
            return self.encode(text + more), self.encode(text)
        *common, control, last = rest
        head = self._start(first) + b"".join(map(self._inner, common))
        longer = b"".join(map(self._inner, self.pieces(control + last + more)))
        return head + longer, head + self._inner(control) + self._inner(last)

    def controls_in(self, text: str) -> list[str]:
        return [part if part in self.controls else part.strip() for part in self.pieces(text)[1::2]]

    def expect(self, pieces: Iterable[str]) -> None:
        """Encode likely pieces ahead, where that is faster. A wrong guess only costs its time."""
        if isinstance(stand_in := self._plain.get(Place.AFTER_CONTROL), StandIn):
            plain = [piece for piece in dict.fromkeys(pieces) if not self._any_control(piece)]
            self._memos[Place.AFTER_CONTROL].update(stand_in.ids_of(plain))

    def forget(self) -> None:
        for memo in self._memos.values():
            memo.clear()

    def use_stand_in(self) -> None:
        if isinstance(self._vocabulary, JsonVocabulary):
            definition = self._vocabulary.definition(self.controls, Place.START)
            reference = self._plain_encoder(Place.START)
            encode = with_stand_in(definition, reference)
            if encode is not reference:  # Its kinds of tokenizer add no space in any place.
                self._plain = dict.fromkeys(Place, encode)

    def _piece_encoder(self, place: Place) -> PlainEncoder:
        def encode(piece: str) -> Ids:
            if control := self.controls.get(piece) or self.controls.get(piece.strip()):
                return as_ids([control.id])
            text = piece.replace(QUOTE_MARK, "")
            if len(text) > PART_CHARS:
                return encode_in_parts(text, *map(self._plain_encoder, (place, Place.MID_TEXT)))
            return self._plain_encoder(place)(text) if text else b""

        return encode

    def _plain_encoder(self, place: Place) -> PlainEncoder:
        if place not in self._plain:
            self._plain[place] = self._vocabulary.plain_encoder(self.controls, place)
        return self._plain[place]

    def _marked(self, match: re.Match[str]) -> str:
        if match[0] in self.controls:
            self.quoted[match[0]] = None
        return QUOTE_MARK.join(match[0]) + QUOTE_MARK
