"""Preference tuning."""

from typing import Any

from erniekit.data.batches.forest import Forest
from erniekit.data.rows import parsers
from erniekit.readers.base import BaseReader


class DPOReader(BaseReader):
    """Pairs of a chosen and a rejected answer, in one pack behind one copy of their prompt.

    A batch adds `pair_ids` (the pair's number in the batch) and `side_ids` (0 for chosen, 1 for
    rejected). Both are -1 where there is no label.
    """

    _parse_known = staticmethod(parsers.parse_preference)

    def _arrays(self, forest: Forest) -> dict[str, Any]:
        return super()._arrays(forest) | {"pair_ids": forest.piece_ids, "side_ids": forest.sides}
