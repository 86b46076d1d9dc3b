"""Noise-contrastive alignment, which holds each reward in place, and not only their difference."""

from paddle import Tensor

from erniekit.losses.preference import PreferenceLoss, softplus


class NCAPair(PreferenceLoss):
    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        good, bad = self.settings.beta * chosen, self.settings.beta * rejected
        return softplus(-good) + 0.5 * (softplus(good) + softplus(bad))
