"""The original DPO loss."""

from typing import Any

from numpy.typing import NDArray
from paddle import Tensor

from erniekit.losses.preference import PreferenceLoss


class Sigmoid(PreferenceLoss):
    def notes(self) -> list[str]:
        if self.settings.normalize_logps is not None:
            return []
        return ["normalize_logps is off, as in TRL and PaddleFormers. ERNIEKit's default is true."]

    def weights(self, lengths: NDArray[Any]) -> NDArray[Any]:
        if self.settings.normalize_logps:
            return lengths.mean(1, keepdims=True) / lengths
        return super().weights(lengths)

    def pair_losses(self, lead: Tensor) -> Tensor:
        return self.smoothed(self.settings.beta * lead)
