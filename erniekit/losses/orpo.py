"""ORPO: the SFT loss on the chosen answer, and `beta` times the odds ratio's."""

from paddle import Tensor

from erniekit.losses.odds_ratio import OddsRatio


class ORPO(OddsRatio):
    reads = (*OddsRatio.reads, "beta")

    def notes(self) -> list[str]:
        if self.settings.beta == 1:
            return []
        return ["orpo weighs the odds ratio by beta, as in TRL. For ERNIEKit's, set beta to 1."]

    def sft_weight(self) -> float:
        return self.settings.sft_loss_ratio or 1.0

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return self.settings.beta * super().losses(chosen, rejected)
