"""Grids of patches on the device, with their positions.

Attention does not care for order, so the patches that become one token are put together from the
start. Joining them is then a reshape.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

from erniekit.data.pictures.grids import cell_order
from erniekit.data.pictures.processor import Grid
from erniekit.models.vision.shape import TowerShape
from erniekit.ops.reference import Ops, Rotate

#: A grid, with its pixels row by row.
Frame = tuple[Grid, NDArray[np.float32]]


class Patches:
    def __init__(self, frames: Sequence[Frame], shape: TowerShape, ops: Ops) -> None:
        self._shape, self._ops = shape, ops
        grids = [grid for grid, _ in frames]
        self.sizes = [rows * columns for rows, columns in grids]
        orders = [cell_order(grid, shape.merge) for grid in grids]
        starts = np.cumsum([0, *self.sizes])
        order = np.concatenate([own + start for own, start in zip(orders, starts)])
        pixels = paddle.concat([paddle.to_tensor(pixels) for _, pixels in frames])
        self.pixels = paddle.gather(pixels, paddle.to_tensor(order))
        #: [2, patches]: each one's row and column, and how many of those its grid has.
        self._places = np.hstack([np.divmod(own, grid[1]) for own, grid in zip(orders, grids)])
        self._extents = np.repeat(grids, self.sizes, axis=0).T
        self.rotate = self._rope()

    def positions_from(self, table: Tensor) -> Tensor:
        """The table's rows, stretched over each grid by bilinear interpolation."""
        side = self._shape.table_side
        if self._shape.fitting is None:
            return functional.embedding(paddle.to_tensor(np.dot((side, 1), self._places)), table)
        if self._shape.fitting == "corners":
            exact = self._places * (side - 1) / np.maximum(1, self._extents - 1)
        else:
            exact = ((self._places + 0.5) * side / self._extents - 0.5).clip(0, side - 1)
        low = exact.astype(np.int64)
        ends = (low, 1 - (exact - low)), (np.minimum(low + 1, side - 1), exact - low)
        total: Any = 0
        for (rows, down), (columns, across) in (
            (first, second) for first in ends for second in ends
        ):
            weights = paddle.to_tensor((down[0] * across[1])[:, None].astype(np.float32))
            corner = functional.embedding(paddle.to_tensor(rows[0] * side + columns[1]), table)
            total += corner.astype("float32") * weights
        return total.astype(table.dtype)

    def _rope(self) -> Rotate:
        if self._shape.rope_theta is None:
            return lambda query, key: (query, key)
        half = self._shape.width // self._shape.heads // 2
        frequencies = (self._shape.rope_theta ** -(np.arange(0, half, 2) / half)).astype(np.float32)
        angles = np.hstack(
            [np.outer(axis.astype(np.float32), frequencies) for axis in self._places]
        )
        cos, sin = (paddle.to_tensor(np.tile(wave(angles), 2)) for wave in (np.cos, np.sin))
        return self._ops.rope(cos, sin, interleaved=False)
