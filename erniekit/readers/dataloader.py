"""What a reader needs to work inside `paddle.io.DataLoader`, which reads ahead of the loop."""

import inspect
import mmap
from collections import deque
from typing import Any

import numpy as np

from erniekit.data.batching.loader import Position
from erniekit.device import import_paddle
from erniekit.errors import ConfigError

# Far more than a loader asks for ahead.
_recent: deque[Any] = deque(maxlen=64)
_MOST_WORKERS = 1024


class Loadable:
    """Python lets a class take on further bases only if it has one besides `object`."""


class SharedState:
    """What the loop's reader and its copies in a loader's workers tell each other."""

    def __init__(self) -> None:
        layout = np.dtype(
            [
                ("is_read_ahead", "?"),
                ("start", "<i8", len(Position._fields)),
                ("plan_version", "<i8"),
                ("has_finished", "?", _MOST_WORKERS),
            ]
        )
        # A forked process shares these pages, where it gets a copy of all others.
        self._cells = np.frombuffer(mmap.mmap(-1, layout.itemsize), layout)[0]

    @property
    def is_read_ahead(self) -> bool:
        return bool(self._cells["is_read_ahead"])

    def set_start(self, position: Position, plan_version: int) -> None:
        """The loop's reader stands here, and no loader has read from there yet."""
        self._cells["start"], self._cells["plan_version"] = position, plan_version
        self._cells["is_read_ahead"] = self._cells["has_finished"] = False

    def start(self, worker: int = 0) -> tuple[Position, int]:
        """Where a pass begins, and in which version of the plan."""
        position = Position(*self._cells["start"].tolist())
        if self._cells["has_finished"][worker]:
            position = Position(position.epoch)
        return position, int(self._cells["plan_version"])

    def begin_pass(self) -> None:
        self._cells["is_read_ahead"] = True

    def finish_pass(self, worker: int) -> None:
        self._cells["has_finished"][worker] = True


def become_a_dataset(reader: type) -> None:
    """The loader goes by the class alone, and the data verbs use readers without Paddle."""
    if reader.__bases__ == (Loadable,):
        reader.__bases__ += (import_paddle().io.IterableDataset,)


def worker() -> Any:
    """This process among a loader's workers, or None."""
    return import_paddle().io.get_worker_info()


def fetcher() -> Any:
    """The part of a loader that is calling, or None. Paddle tells a dataset nothing of it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "paddle.io.dataloader.fetcher":
            return frame.f_locals["self"]
    return None


def check_no_axis_is_added(reader: object) -> None:
    """A dataset around the reader may take its batches apart, so that is left to its author."""
    calling, stacks = fetcher(), import_paddle().io.dataloader.collate.default_collate_fn
    if calling and calling.dataset is reader and calling.collate_fn is stacks:
        raise ConfigError(
            "A reader gives whole batches, and DataLoader would stack them along another axis. "
            "Write DataLoader(reader, batch_size=None), and give the reader the batch_size."
        )


def kept_until_sent(tensors: dict[str, Any]) -> dict[str, Any]:
    """A worker queues only a pointer into each tensor, and crashes if that is freed first."""
    _recent.append(list(tensors.values()))
    return tensors
