"""IPO: the lead per token is drawn to a fixed value, and not pushed without end."""

from paddle import Tensor

from erniekit.losses.preference import PreferenceLoss


class IPO(PreferenceLoss):
    goes_by_token = True

    def pair_losses(self, lead: Tensor) -> Tensor:
        return (lead - 1 / (2 * self.settings.beta)).square()
