"""SimPO: log-probabilities per token, with a margin and no reference."""

from typing import Any

from numpy.typing import NDArray
from paddle import Tensor

from erniekit.losses.preference import PreferenceLoss


class SimPO(PreferenceLoss):
    needs_reference = False

    def weights(self, lengths: NDArray[Any]) -> NDArray[Any]:
        return 1 / lengths

    def pair_losses(self, lead: Tensor) -> Tensor:
        return self.smoothed(self.settings.beta * lead - self.settings.simpo_gamma)
