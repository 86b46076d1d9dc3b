"""Pictures among tokens.

All pictures of a size have the same run of tokens. So until a model is given it, the run holds a
stamp: numbers beyond any vocabulary, made from the picture's content. Whatever compares or digests
tokens then tells pictures apart, and a stamp that reaches a model by mistake fails loudly.

    text, opening stamp, two more words of its digest, filling, text
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from erniekit.data.pictures.processor import View
from erniekit.data.text.vocabulary import ID_BYTES, Ids

#: A stamp's first number is from OPENS, and its others are from CONTINUES.
OPENS, CONTINUES = 2 << 30, 3 << 30
_DIGEST_WORDS = 3


class Sighting(NamedTuple):
    """A picture in a sequence."""

    #: Of its run of tokens.
    start: int
    view: View


class Revealed(NamedTuple):
    """A sequence as a model takes it."""

    ids: NDArray[np.int64]
    #: [3, tokens]
    positions: NDArray[np.int64]


def stamp_of(view: View) -> Ids:
    stamp = np.full(len(view.layout.ids), CONTINUES, np.uint32)
    stamp[0] = OPENS
    stamp[:_DIGEST_WORDS] += np.frombuffer(xxh3_128_digest(view.key), "<u4")[:_DIGEST_WORDS] >> 2
    return stamp.tobytes()


def whole_part(ids: Any, common: int) -> int:
    """Two pictures' stamps may begin alike by chance. `ids` differs from another at `common`."""
    while 0 < common < len(ids) and ids[common] >= CONTINUES:
        common -= 1
    return common


def stamped(ids: Ids, tag: Sequence[int], views: Sequence[View]) -> tuple[Ids, list[Sighting]]:
    """With each picture's stamp in the place of the template's tag for it."""
    parts, sightings, cursor, length = [], [], 0, 0
    for place, view in zip(tag_places(ids, tag), views):
        sightings.append(Sighting(length + place - cursor, view))
        parts += [ids[cursor * ID_BYTES : place * ID_BYTES], stamp_of(view)]
        cursor, length = place + len(tag), sightings[-1].start + len(view.layout.ids)
    return b"".join([*parts, ids[cursor * ID_BYTES :]]), sightings


def tag_places(ids: Ids, tag: Sequence[int]) -> list[int]:
    tokens = np.frombuffer(ids, np.uint32)
    starts = np.flatnonzero(tokens == tag[0]).tolist()
    return [start for start in starts if tokens[start : start + len(tag)].tolist() == [*tag]]


def revealed(tokens: NDArray[Any], sightings: Sequence[Sighting]) -> Revealed:
    ids, positions = tokens.astype(np.int64), np.tile(np.arange(len(tokens)), (3, 1))
    for start, view in sightings:
        end, offsets = start + len(view.layout.ids), view.layout.positions
        ids[start:end] = view.layout.ids
        if offsets is not None:
            positions[:, end:] += offsets.max() + 1 - (end - start)
            positions[:, start:end] = positions[0, start] + offsets
    return Revealed(ids, positions)
