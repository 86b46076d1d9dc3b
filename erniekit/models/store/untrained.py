"""Tokens that a base model has never learned to write."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: Rows are twins within this share of the usual distance from the rows' mean. SmolLM2's end of turn
#: is at 0.02 in the base model, and at 0.16 to 0.2 in the instruction-tuned ones.
_NEAR = 0.1
_ROWS_AT_ONCE = 4096


def without_a_row_of_their_own(head: NDArray[Any], ids: Sequence[int]) -> list[int]:
    """Pre-training pushes the rows of all unseen tokens the same way, until they are twins.

    While the head is frozen, no state can then make one much likelier than the others.
    """
    centre = head[:: max(1, len(head) // _ROWS_AT_ONCE)].astype(np.float32).mean(0)
    own = head[list(ids)].astype(np.float32) - centre
    nearest, squares = np.full(len(ids), np.inf), []
    for start in range(0, len(head), _ROWS_AT_ONCE):
        rows = head[start : start + _ROWS_AT_ONCE].astype(np.float32) - centre
        squares.append(np.square(rows).sum(1))
        gaps = squares[-1] - 2 * own @ rows.T + np.square(own).sum(1, keepdims=True)
        gaps[np.equal.outer(ids, start + np.arange(len(rows)))] = np.inf
        nearest = np.minimum(nearest, gaps.min(1))
    limit = _NEAR**2 * np.median(np.concatenate(squares))
    return [token for token, gap in zip(ids, nearest) if gap < limit]
