"""IPO: the lead per token is drawn to a fixed value, and not pushed without end."""

from typing import Any

from numpy.typing import NDArray
from paddle import Tensor

from erniekit.losses.preference import PreferenceLoss


class IPO(PreferenceLoss):
    def weights(self, lengths: NDArray[Any]) -> NDArray[Any]:
        return 1 / lengths

    def pair_losses(self, lead: Tensor) -> Tensor:
        return (lead - 1 / (2 * self.settings.beta)).square()
