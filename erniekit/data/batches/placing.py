"""Where the pictures are among a batch's positions."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.data.pictures.processor import View
from erniekit.data.pictures.stamps import Sighting


class Placed(NamedTuple):
    view: View
    #: The positions that are its placeholders.
    places: NDArray[np.int64]
    #: Which of its features each takes. Generation may read a picture in several passes.
    features: NDArray[np.int64]


def placed(sightings: Sequence[Sighting], part: slice, first: int) -> Iterable[Placed]:
    """For a part of a sequence that is laid out from position `first` on."""
    for start, view in sightings:
        depths = start + view.layout.slots
        if len(features := np.flatnonzero((part.start <= depths) & (depths < part.stop))):
            yield Placed(view, depths[features] + first - part.start, features)
