"""SimPO: log-probabilities per token, with a margin and no reference."""

from paddle import Tensor

from erniekit.losses.preference import PreferenceLoss


class SimPO(PreferenceLoss):
    needs_reference = False
    goes_by_token = True
    reads = (*PreferenceLoss.reads, "simpo_gamma")

    def pair_losses(self, lead: Tensor) -> Tensor:
        return self.smoothed(self.settings.beta * lead - self.settings.simpo_gamma)
