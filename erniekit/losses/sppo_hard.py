"""SPPO with hard labels: each answer's reward is drawn to its own fixed value."""

from paddle import Tensor

from erniekit.losses.preference import PreferenceLoss


class SPPOHard(PreferenceLoss):
    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        aim = 0.5 / self.settings.beta
        return (chosen - aim).square() + (rejected + aim).square()
