"""What a reader needs to work inside `paddle.io.DataLoader`, which reads ahead of the loop."""

import inspect
import mmap
from collections import deque
from typing import Any

import numpy as np

from erniekit.data.batching.loader import Position
from erniekit.device import import_paddle
from erniekit.errors import ConfigError

# The batches that a worker has yielded last: far more than a DataLoader prefetches.
_recent: deque[Any] = deque(maxlen=64)
_MAX_WORKERS = 1024


class Loadable:
    """An empty base class. Python lets a class gain bases only if it has one besides `object`."""


class SharedState:
    """Shared memory between the loop's reader and its copies in a DataLoader's workers."""

    def __init__(self) -> None:
        layout = np.dtype(
            [
                ("is_read_ahead", "?"),
                ("start", "<i8", len(Position._fields)),
                ("plan_version", "<i8"),
                ("has_finished", "?", _MAX_WORKERS),
            ]
        )
        # A forked process shares these pages, where it gets a copy of all others.
        self._cells = np.frombuffer(mmap.mmap(-1, layout.itemsize), layout)[0]

    @property
    def is_read_ahead(self) -> bool:
        return bool(self._cells["is_read_ahead"])

    def set_start(self, position: Position, plan_version: int) -> None:
        """Record the position of the loop's reader, from which no DataLoader has read yet."""
        self._cells["start"], self._cells["plan_version"] = position, plan_version
        self._cells["is_read_ahead"] = self._cells["has_finished"] = False

    def start(self, worker: int) -> tuple[Position, int]:
        """Return where a pass begins, and in which version of the plan."""
        position = Position(*self._cells["start"].tolist())
        if self._cells["has_finished"][worker]:
            position = Position(position.epoch)
        return position, int(self._cells["plan_version"])

    def begin_pass(self) -> None:
        self._cells["is_read_ahead"] = True

    def finish_pass(self, worker: int) -> None:
        self._cells["has_finished"][worker] = True


def make_iterable_dataset(reader: type) -> None:
    """Add Paddle's `IterableDataset` to a class's bases, which is what a DataLoader checks.

    It cannot be a base from the start, because the data commands use readers without Paddle.
    """
    if reader.__bases__ == (Loadable,):
        reader.__bases__ += (import_paddle().io.IterableDataset,)


def fetcher() -> Any:
    """Find the DataLoader's fetcher on the call stack, or None. Paddle tells a dataset nothing."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__") == "paddle.io.dataloader.fetcher":
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def check_no_axis_is_added(reader: object) -> None:
    """Refuse a DataLoader that would stack the reader's batches.

    A dataset that wraps the reader may take its batches apart, so that case is left to its author.
    """
    caller = fetcher()
    default_collate = import_paddle().io.dataloader.collate.default_collate_fn
    if caller and caller.dataset is reader and caller.collate_fn is default_collate:
        raise ConfigError(
            "A reader gives whole batches, and DataLoader would stack them along another axis. "
            "Write DataLoader(reader, batch_size=None), and give the reader the batch_size."
        )


def kept_until_sent(tensors: dict[str, Any]) -> dict[str, Any]:
    """Keep tensors alive: a worker queues only pointers, and crashes if they are freed first."""
    _recent.append(list(tensors.values()))
    return tensors
