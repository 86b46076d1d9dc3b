"""A batch on its way to a model: packed on the host, and sent to the device in one piece."""

from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.data.batches.flat import Flat
from erniekit.ops.attention import Attend, Attention


class ModelInput(NamedTuple):
    """A `Flat` on the device. A forward pass needs nothing else from the host."""

    ids: Tensor
    positions: Tensor
    scored: Tensor
    labels: Tensor
    attend: Attend
    is_padding: bool
    #: What the loss sent along.
    targets: Tensor | None


class HostInput:
    """Needs no device, so the thread that makes batches makes this too."""

    def __init__(
        self, flat: Flat, attention: Attention, targets: NDArray[Any] | None = None
    ) -> None:
        self._attention, self._targets = attention, targets
        self.is_padding = flat.is_padding
        #: The length of the longest sequence.
        self.depth = int(flat.positions.max()) + 1
        vectors = [flat.ids, flat.positions, flat.scored, flat.labels, *attention.arrays.values()]
        self._sizes = list(map(len, vectors))
        self._integers = np.concatenate(vectors, dtype=np.int64)

    def upload(self) -> ModelInput:
        """All integers go in one transfer. A loss with real numbers of its own adds a second."""
        ids, positions, scored, labels, *rest = paddle.to_tensor(self._integers).split(self._sizes)
        attend = self._attention.on_device(dict(zip(self._attention.arrays, rest)))
        targets = None if self._targets is None else paddle.to_tensor(self._targets)
        return ModelInput(ids, positions, scored, labels, attend, self.is_padding, targets)
