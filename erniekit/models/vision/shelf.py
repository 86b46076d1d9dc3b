"""What frozen layers have made of pictures, kept in the host's memory."""

from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor


class Shelf:
    """Once it is full, it stays as it is. An epoch meets each picture once, so making room for a
    new one would only put out another that is still to come.
    """

    def __init__(self, most_bytes: int = 0, *, of_training: bool = False) -> None:
        """Without `of_training`, it keeps only what evaluation and DPO's references see."""
        self.is_in_use = most_bytes > 0
        self._room, self._of_training = most_bytes, of_training
        self._arrays: dict[bytes, NDArray[Any]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._arrays

    def __getitem__(self, key: bytes) -> Tensor:
        return paddle.to_tensor(self._arrays[key])

    def offer(self, key: bytes, values: Tensor, is_training: bool) -> None:
        size = int(values.size) * values.element_size()
        if size <= self._room and (self._of_training or not is_training):
            self._arrays[key], self._room = values.numpy(), self._room - size
