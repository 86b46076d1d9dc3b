"""From pixels to features: a tower and an aligner, each computed no more often than it must be."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import paddle
from paddle import Tensor, nn

from erniekit.data.pictures.processor import View
from erniekit.models.inputs import Pictures
from erniekit.models.vision.patches import Frame, Patches
from erniekit.models.vision.shape import TowerShape
from erniekit.models.vision.shelf import Shelf
from erniekit.ops.reference import Ops


class Sight(nn.Layer):
    """One block to sharding. Its layers have their paths elsewhere in the model."""

    def __init__(
        self,
        shape: TowerShape,
        ops: Ops,
        *,
        encode: Callable[[Patches, bool], Tensor],
        tower: Sequence[nn.Layer],
        align: Callable[[Tensor], Tensor],
        aligner: Sequence[nn.Layer],
    ) -> None:
        """`encode` computes with the layers `tower`, and `align` with the layers `aligner`.

        The first gives a row for each patch, and the second one for each token. Where the tower
        has taps, their results follow the main one in each row.
        """
        super().__init__()
        self._shape, self._ops, self._functions = shape, ops, (encode, align)
        self.tower, self.aligner = nn.LayerList(tower), nn.LayerList(aligner)
        self.shelf = Shelf()

    def is_learning(self) -> bool:
        return paddle.is_grad_enabled() and _is_trained(self)

    def forward(self, pictures: Pictures, recomputes: bool, is_training: bool) -> Tensor:
        """The features of all pictures, one after the other."""
        encode, align = self._functions
        if not (pictures.views or self.is_learning()):
            return paddle.zeros([1])
        if paddle.is_grad_enabled() and _is_trained(self.tower):
            frames = [frame for view in pictures.views for frame in _frames(view, pictures)]
            patches = Patches(frames or [self._blank()], self._shape, self._ops)
            return align(encode(patches, recomputes))
        new = [view for view in pictures.views if view.key not in pictures.held]
        is_finished = not _is_trained(self.aligner)
        fixed = self._without_gradients(new, pictures, is_finished, is_training)
        if self.is_learning():
            return align(paddle.concat(fixed or self._encoded([self._blank()], False)))
        for view, values in zip(new, fixed):
            pictures.held[view.key] = values if is_finished else align(values)
        return paddle.concat([pictures.held[view.key] for view in pictures.views])

    def _without_gradients(
        self, views: list[View], pictures: Pictures, aligns: bool, is_training: bool
    ) -> list[Tensor]:
        """A grid at a time, so that a result is the same in any batch, and after a resume."""
        new = [view for view in views if view.key not in self.shelf]
        parts = iter(self._encoded([f for view in new for f in _frames(view, pictures)], aligns))
        made = {view.key: paddle.concat([*islice(parts, len(view.layout.grids))]) for view in new}
        for key, values in made.items() if not _is_trained(self.tower) else ():
            self.shelf.offer(key, values, is_training)
        return [made[view.key] if view.key in made else self.shelf[view.key] for view in views]

    def _encoded(self, frames: list[Frame], aligns: bool) -> list[Tensor]:
        encode, align = self._functions

        def compute(frame: Frame) -> Tensor:
            states = encode(Patches([frame], self._shape, self._ops), False)
            return align(states) if aligns else states

        sizes = [len(pixels) for _, pixels in frames]
        # After a resume the shelf is empty, so a picture is computed in other company.
        return self._ops.side_by_side(compute, frames, sizes, steady=self.shelf.is_in_use)

    def _blank(self) -> Frame:
        """Every trained weight must get a gradient from every batch, also from one of text."""
        merge, patch = self._shape.merge, self._shape.patch
        return (merge, merge), np.zeros((merge**2, 3 * patch**2), np.float32)


def _frames(view: View, pictures: Pictures) -> Iterator[Frame]:
    grids = view.layout.grids
    return zip(grids, np.split(pictures.decoding[view.key].result(), len(grids)))


def _is_trained(layer: nn.Layer) -> bool:
    return not all(parameter.stop_gradient for parameter in layer.parameters())
