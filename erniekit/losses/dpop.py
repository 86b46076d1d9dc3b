"""DPO-Positive, in ERNIEKit's form: a penalty where the chosen answer has become less likely."""

from paddle import Tensor
from paddle.nn.functional import relu

from erniekit.losses.preference import PreferenceLoss, softplus


class DPOP(PreferenceLoss):
    reads = (*PreferenceLoss.reads, "dpop_lambda")

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        penalty = self.settings.dpop_lambda * relu(-chosen)
        return softplus(self.settings.beta * (rejected - chosen)) + penalty
