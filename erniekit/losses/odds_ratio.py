"""The odds ratio of the two answers' mean tokens, with no reference. ERNIEKit calls it `or`."""

from paddle import Tensor

from erniekit.losses.preference import PreferenceLoss, softplus

#: Float32 cannot tell a smaller doubt from none, whose odds would be infinite.
_LEAST_DOUBT = 1e-7


class OddsRatio(PreferenceLoss):
    needs_reference = False
    goes_by_token = True
    reads = tuple(key for key in PreferenceLoss.reads if key != "beta")

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return softplus(_log_odds(rejected) - _log_odds(chosen))


def _log_odds(log_probability: Tensor) -> Tensor:
    return log_probability - (1 - log_probability.exp()).clip(min=_LEAST_DOUBT).log()
