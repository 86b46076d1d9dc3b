"""Long text in parts, since a tokenizer needs 200 bytes for each character that it is given."""

import itertools
import re

from erniekit.data.text.vocabulary import Ids, PlainEncoder

PART_CHARS = 1 << 18
_MARGIN = 1024
_TRIES = 32
# Where tokenizers usually end a word, the likeliest first.
_EDGES = [re.compile(edge) for edge in (r"(?<=\S) (?=\S)", r"(?<=\w)\W", r"(?s:.)")]


def encode_in_parts(text: str, first: PlainEncoder, further: PlainEncoder) -> Ids:
    """`further` encodes from the middle of a text. A cut is made only where it changes no id."""

    def changes_nothing(cut: int) -> bool:
        before, after = text[cut - _MARGIN : cut], text[cut : cut + _MARGIN]
        return further(before) + further(after) == further(before + after)

    cuts = [0]
    for start in range(PART_CHARS, len(text) - 2 * _MARGIN, PART_CHARS):
        found = (edge.finditer(text, start, start + 8 * _MARGIN) for edge in _EDGES)
        tries = (match.start() for one in found for match in itertools.islice(one, _TRIES))
        cuts += itertools.islice(filter(changes_nothing, tries), 1)
    parts = (text[start:end] for start, end in itertools.pairwise([*cuts, len(text)]))
    return first(next(parts)) + b"".join(map(further, parts))
