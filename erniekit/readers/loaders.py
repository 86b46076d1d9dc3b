"""What a reader needs to work inside `paddle.io.DataLoader`."""

from collections import deque
from typing import Any

from erniekit.device import import_paddle

# Far more than a loader asks for ahead.
_recent: deque[Any] = deque(maxlen=64)


class Loadable:
    """Python lets a class take on further bases only if it has one besides `object`."""


def become_a_dataset(reader: type) -> None:
    """The loader goes by the class alone, and the data verbs use readers without Paddle."""
    if reader.__bases__ == (Loadable,):
        reader.__bases__ += (import_paddle().io.IterableDataset,)


def worker() -> Any:
    """This process among a loader's workers, or None."""
    return import_paddle().io.get_worker_info()


def kept_until_sent(tensors: dict[str, Any]) -> dict[str, Any]:
    """A worker queues only a pointer into each tensor, and crashes if that is freed first."""
    _recent.append(list(tensors.values()))
    return tensors
