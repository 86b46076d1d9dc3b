"""The keys and values of generation: one table of slots, a slot for each computed token."""

import functools

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

from erniekit.models.shape import Shape
from erniekit.ops.kernels import dtype_of, has_kernels

Slots = NDArray[np.int64]


class Cache:
    """Sequences with a common prefix hold the same slots for it. A slot is free once none does."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._holders = np.zeros(0, np.int32)
        #: Whether a slot has its keys and values.
        self.is_filled = np.zeros(0, bool)
        #: For each layer, keys and values as [key heads x slots, dim].
        self._tables: dict[int, list[Tensor]] = {}

    @property
    def capacity(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.capacity - np.count_nonzero(self._holders)

    def grow(self, capacity: int) -> None:
        more, heads = capacity - self.capacity, self.shape.num_key_value_heads
        self._holders, self.is_filled = (
            np.pad(flags, (0, more)) for flags in (self._holders, self.is_filled)
        )
        for tables in self._tables.values():
            for number, table in enumerate(tables):
                room = paddle.empty([heads, more, table.shape[1]], table.dtype)
                joined = paddle.concat([table.reshape([heads, -1, table.shape[1]]), room], 1)
                tables[number] = joined.reshape([-1, table.shape[1]])

    def take(self, count: int) -> Slots:
        """The free ones that lie closest together."""
        free = np.flatnonzero(self._holders == 0)
        first = (free[count - 1 :] - free[: len(free) - count + 1]).argmin()
        slots = free[first : first + count].copy()
        self._holders[slots], self.is_filled[slots] = 1, False
        return slots

    def hold(self, slots: Slots) -> None:
        self._holders[slots] += 1

    def release(self, slots: Slots) -> None:
        self._holders[slots] -= 1

    def rows_of(self, slots: Slots) -> NDArray[np.int64]:
        """[key heads, ...]: where the tables have these slots."""
        return np.add.outer(np.arange(self.shape.num_key_value_heads) * self.capacity, slots)

    def tables(self, layer: int, dtype: str) -> list[Tensor]:
        """Its keys and values, which are made at their first use."""
        if layer not in self._tables:
            self._tables[layer] = [self._new_table(dtype) for _ in range(2)]
        return self._tables[layer]

    def write(self, layer: int, rows: Tensor, key: Tensor, value: Tensor) -> None:
        for table, new in zip(self.tables(layer, dtype_of(value)), (key, value)):
            paddle.scatter_(table, rows, new.reshape([-1, new.shape[-1]]).astype(table.dtype))

    def read(self, layer: int, rows: Tensor) -> list[Tensor]:
        """Keys and values, as [rows, dim]. On the CPU, `gather` would use one thread."""
        return [functional.embedding(rows, table) for table in self._tables[layer]]

    def _new_table(self, dtype: str) -> Tensor:
        # XPU2 scatters only float32. Paddle would move the whole table to the host to do it.
        dtype = dtype if _can_scatter(paddle.get_device(), dtype) else "float32"
        rows = self.shape.num_key_value_heads * self.capacity
        return paddle.empty([rows, self.shape.head_dim], dtype)


@functools.cache
def _can_scatter(device: str, dtype: str) -> bool:
    return dtype == "float32" or has_kernels(device, ["scatter"], dtype)
