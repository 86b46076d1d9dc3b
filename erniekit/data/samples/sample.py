"""A sample: the tokens of one record, and which of them are trained."""

from collections.abc import Sequence
from typing import NamedTuple

from erniekit.data.images.placeholders import CONTINUES, ImageSpan, whole_part
from erniekit.data.tokenization.vocabulary import ID_BYTES, Ids


class Span(NamedTuple):
    """Tokens `start` to `end` are trained, and then `stop`, whatever the input has next.

    With tokens  a b c d S  and Span(2, 4, stop=E), the labels are  - c d E -
    """

    start: int
    end: int
    stop: int


class Branch(NamedTuple):
    """One sequence as the model sees it. A template that rewrites history makes several."""

    ids: Ids
    spans: list[Span]
    #: Leading positions that it has in common with the branch before it in its piece.
    shared: int = 0
    #: 1 for a pair's rejected side, and for an answer that is labelled bad.
    side: int = 0
    #: `ids` has their stamps.
    images: Sequence[ImageSpan] = ()

    @property
    def length(self) -> int:
        return len(self.ids) // ID_BYTES

    @property
    def prefix(self) -> Ids:
        """The positions before its first label. A position holds one label, so only these share."""
        return self.ids[: (self.spans[0].start - 1) * ID_BYTES]


#: Branches that must go into one pack: one for SFT and text, both sides for a preference pair.
Piece = list[Branch]


class Sample(NamedTuple):
    pieces: list[Piece]
    #: Whether turns were left out to make it fit.
    trimmed: bool = False
    #: A number of its own for the loss: a pair's gap in scores.
    value: float | None = None


class TooLong(Exception):
    """The record does not fit in a pack. The argument is how many tokens it needs at least."""


def common_length(first: Ids, second: Ids) -> int:
    """How many leading ids the two have in common. That never ends inside an image."""
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size], "big") ^ int.from_bytes(second[:size], "big")
    common = (size - (difference.bit_length() + 7) // 8) // ID_BYTES
    if difference and first[common * ID_BYTES + 3] >= CONTINUES >> 24:
        return whole_part(memoryview(first).cast("I"), common)
    return common
