"""Cutting a forest's attention into blocks, so that the CPU never pays for the whole square."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Below this many queries, a block costs more in calls than it saves in arithmetic.
_FEWEST_QUERIES = 48
_MOST_QUERIES = 128
# Each part copies the keys before it. With fewer parts, their large scores fragment the heap.
_MOST_PARTS = 32


class Block(NamedTuple):
    queries: NDArray[np.int64]
    #: The positions that any of the queries sees: the block's ancestors, then itself.
    keys: NDArray[np.int64]
    #: [queries, keys]
    sees: NDArray[np.bool_]


def attention_blocks(visible_until: NDArray[Any]) -> Iterator[Block]:
    """One block for each unbranched run. Short runs are joined, and long ones divided."""
    length = len(visible_until)
    bounds = [0]
    for run_end in np.unique(visible_until).tolist():
        start = bounds[-1]
        if run_end - start >= _FEWEST_QUERIES or run_end == length:
            parts = min(math.ceil((run_end - start) / _MOST_QUERIES), _MOST_PARTS)
            bounds += [start + (run_end - start) * part // parts for part in range(1, parts + 1)]
    for start, end in itertools.pairwise(bounds):
        queries = np.arange(start, end)
        keys = np.flatnonzero(visible_until[:end] > start)
        sees = (keys <= queries[:, None]) & (queries[:, None] < visible_until[keys])
        yield Block(queries, keys, sees)
