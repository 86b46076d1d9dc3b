"""The KV cache: for each layer, tables of keys and values with a slot for each computed token."""

import functools
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from erniekit.models.config import ModelConfig
from erniekit.ops.attention import Slots
from erniekit.ops.fused import dtype_name, has_kernels


class SequenceSlice(NamedTuple):
    """A sequence's slots up to where this pass takes it. Its last `new` positions are computed."""

    slots: Slots
    new: int


class KVCache:
    """Reference-counted slots, so that sequences with a common prefix share it (prefix caching)."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self._ref_counts = np.zeros(0, np.int32)
        #: Whether a slot has its keys and values.
        self.is_filled = np.zeros(0, bool)
        #: For each layer, keys and values as [KV heads x slots, dim].
        self._tables: dict[int, list[Tensor]] = {}

    @property
    def capacity(self) -> int:
        return len(self._ref_counts)

    @property
    def free(self) -> int:
        """The number of slots that no sequence holds."""
        return self.capacity - np.count_nonzero(self._ref_counts)

    def grow(self, capacity: int) -> None:
        more = capacity - self.capacity
        heads = self.config.num_key_value_heads
        self._ref_counts = np.pad(self._ref_counts, (0, more))
        self.is_filled = np.pad(self.is_filled, (0, more))
        for tables in self._tables.values():
            for number, table in enumerate(tables):
                room = paddle.empty([heads, more, table.shape[1]], table.dtype)
                joined = paddle.concat([table.reshape([heads, -1, table.shape[1]]), room], 1)
                tables[number] = joined.reshape([-1, table.shape[1]])

    def take(self, count: int) -> Slots:
        """Allocate the `count` free slots that lie closest together."""
        free = np.flatnonzero(self._ref_counts == 0)
        first = (free[count - 1 :] - free[: len(free) - count + 1]).argmin()
        slots = free[first : first + count].copy()
        self._ref_counts[slots], self.is_filled[slots] = 1, False
        return slots

    def hold(self, slots: Slots) -> None:
        self._ref_counts[slots] += 1

    def release(self, slots: Slots) -> None:
        self._ref_counts[slots] -= 1

    def table_rows(self, slots: Slots) -> Slots:
        """Return the rows of the tables that hold these slots, as [KV heads, ...]."""
        return np.add.outer(np.arange(self.config.num_key_value_heads) * self.capacity, slots)

    def tables(self, layer: int, dtype: str) -> list[Tensor]:
        """Return a layer's keys and values, which are allocated at their first use."""
        if layer not in self._tables:
            # XPU2 scatters only float32. Paddle would move the whole table to the host to do it.
            dtype = dtype if _can_scatter(paddle.get_device(), dtype) else "float32"
            shape = [self.config.num_key_value_heads * self.capacity, self.config.head_dim]
            self._tables[layer] = [paddle.empty(shape, dtype) for _ in range(2)]
        return self._tables[layer]

    def write(self, layer: int, rows: Tensor, key: Tensor, value: Tensor) -> None:
        for table, new in zip(self.tables(layer, dtype_name(value)), (key, value)):
            paddle.scatter_(table, rows, new.reshape([-1, new.shape[-1]]).astype(table.dtype))

    def read(self, layer: int, rows: Tensor) -> list[Tensor]:
        """Gather keys and values, as [rows, dim]. On the CPU, `gather` would use one thread."""
        return [functional.embedding(rows, table) for table in self._tables[layer]]


@functools.cache
def _can_scatter(device: str, dtype: str) -> bool:
    return dtype == "float32" or has_kernels(device, ["scatter"], dtype)
