"""A batch on its way to a model: packed on the host, and sent to the device in one piece."""

from collections.abc import Container
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.data.batching.forest import FlatBatch
from erniekit.data.images.processor import start_decoding
from erniekit.models.routing import RouterStats
from erniekit.ops.attention import Attend, Attention


class ImageBatch:
    """A batch's images, each once however often it is shown. Decoding them begins at once."""

    def __init__(
        self, flat: FlatBatch, kept: Container[bytes], held: dict[bytes, Tensor] | None
    ) -> None:
        """`held` has finished features, and gets the new ones. Of `kept`, no pixels are needed."""
        self.views = list({one.view.key: one.view for one in flat.images}.values())
        self.held = {} if held is None else held
        sizes = (len(view.layout.slots) for view in self.views)
        firsts = dict(
            zip((view.key for view in self.views), accumulate(sizes, initial=len(flat.ids)))
        )
        #: For each position, its row among the text's embeddings followed by the features.
        self.rows = np.arange(len(flat.ids))
        for view, places, features in flat.images:
            self.rows[places] = firsts[view.key] + features
        new = (view for view in self.views if view.key not in kept and view.key not in self.held)
        self.decoding = start_decoding(new)


class ModelInput(NamedTuple):
    """A `FlatBatch` on the device. A forward pass needs nothing else from the host."""

    ids: Tensor
    positions: Tensor
    scored: Tensor
    labels: Tensor
    attend: Attend
    is_padding: bool
    #: What the loss sent along.
    targets: Tensor | None
    #: For a vision model: the images, and their `rows`.
    images: tuple[ImageBatch, Tensor] | None = None
    #: For a mixture of experts in training: what its routers report to.
    watch: RouterStats | None = None


class HostInput:
    """Needs no device, so the thread that makes batches makes this too."""

    def __init__(
        self,
        flat: FlatBatch,
        attention: Attention,
        targets: NDArray[Any] | None = None,
        images: ImageBatch | None = None,
    ) -> None:
        self._attention, self._targets, self._images = attention, targets, images
        self._axes = flat.positions.shape[:-1]
        self.flat, self.is_padding = flat, flat.is_padding
        #: The length of the longest sequence.
        self.depth = int(flat.positions.max()) + 1
        vectors = [flat.ids, flat.positions.ravel(), flat.scored, flat.labels]
        vectors += [*attention.arrays.values(), *([images.rows] if images else ())]
        self._sizes = list(map(len, vectors))
        self._integers = np.concatenate(vectors, dtype=np.int64)

    def upload(self) -> ModelInput:
        """All integers go in one transfer. A loss with real numbers of its own adds a second."""
        ids, positions, scored, labels, *rest = paddle.to_tensor(self._integers).split(self._sizes)
        attend = self._attention.on_device(dict(zip(self._attention.arrays, rest)))
        targets = None if self._targets is None else paddle.to_tensor(self._targets)
        positions = positions.reshape([*self._axes, -1]) if self._axes else positions
        images = (self._images, rest[-1]) if self._images else None
        return ModelInput(ids, positions, scored, labels, attend, self.is_padding, targets, images)
