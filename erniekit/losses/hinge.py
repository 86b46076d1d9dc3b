"""The hinge loss of SLiC: a pair that is far enough ahead is left alone."""

from paddle import Tensor
from paddle.nn.functional import relu

from erniekit.losses.preference import PreferenceLoss


class Hinge(PreferenceLoss):
    def pair_losses(self, lead: Tensor) -> Tensor:
        return relu(1 - self.settings.beta * lead)
