"""A decoder whose placeholders get their pictures' features in the place of embeddings."""

from collections.abc import Collection, Sequence

import paddle
from paddle import Tensor, nn

from erniekit.data.batches.flat import Flat
from erniekit.models.decoder import Decoder
from erniekit.models.inputs import ModelInput, Pictures
from erniekit.models.layers import place
from erniekit.models.vision.shape import VisionShape
from erniekit.models.vision.shelf import Shelf
from erniekit.models.vision.sight import Sight
from erniekit.ops.reference import Ops


class VisionModel(Decoder):
    def __init__(
        self, shape: VisionShape, ops: Ops, path: str, layers: dict[str, nn.Layer], sight: Sight
    ) -> None:
        """`layers` are those that `sight` computes with, by their paths."""
        super().__init__(shape, ops, path)
        for own_path, layer in layers.items():
            place(self, own_path, layer)
        self.tower_shape = shape.tower
        self.sight: Sight
        self.__dict__["sight"] = sight  # As a sublayer, it would give its weights a second path.

    def blocks(self) -> list[nn.Layer]:
        return [self.sight, *super().blocks()]

    def freeze(self, parts: Collection[str]) -> None:
        every = {
            "freeze_vision": [self.sight.tower],
            "freeze_aligner": [self.sight.aligner],
            "freeze_lm": [self.stack, self.head],
        }
        roots = [root for part in parts for root in every[part]]
        for parameter in (parameter for root in roots for parameter in root.parameters()):
            parameter.stop_gradient = True

    def keep_features(self, most_bytes: int, *, of_training: bool) -> None:
        self.sight.shelf = Shelf(most_bytes, of_training=of_training)

    def pictures_of(self, flat: Flat, held: dict[bytes, Tensor] | None = None) -> Pictures:
        return Pictures(flat, self.sight.shelf, held)

    def _meant(self, name: str, paths: list[str]) -> list[str]:
        """Recipes that say q_proj mean the decoder's, though a tower has that name too."""
        found = super()._meant(name, paths)
        in_decoder = [path for path in found if path.startswith(f"{self._path}.")]
        return in_decoder if in_decoder and not name.startswith("*") else found

    def _embedded(self, inputs: ModelInput) -> Sequence[Tensor]:
        assert inputs.pictures
        pictures, rows = inputs.pictures
        features = self.sight(pictures, self.recomputes and self.training, self.training)
        [text] = super()._embedded(inputs)
        if not (pictures.views or self.sight.is_learning()):
            return [text]
        widths = [self.shape.hidden_size] * (1 + len(self.tower_shape.taps))
        main, *tapped = features.astype(text.dtype).split(widths, 1)
        tables = [(text, main), *((paddle.zeros_like(text), own) for own in tapped)]
        return [paddle.gather(paddle.concat(table), rows) for table in tables]
