"""The DPO loss and its variants (IPO, SimPO, ORPO and others), on chosen and rejected answers."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn.functional import relu, sigmoid
from xxhash import xxh3_128_hexdigest

from erniekit.data.batching.batch import Batch
from erniekit.data.batching.loader import PlannedBatch
from erniekit.data.index.dataset import Dataset
from erniekit.errors import DataError
from erniekit.losses.base import Loss, pooled
from erniekit.losses.reference_logprobs import measured, side_lengths, totals
from erniekit.models.model import Model
from erniekit.utils.text import counted

# WAS-MODULE-DOC What the losses on a chosen and a rejected answer have in common.


class PreferenceLoss(Loss):
    """An answer's reward is its log-probability, less its reference, times its weight.

    A subclass gives `pair_losses`, or `losses` where it needs the two rewards apart.
    """

    needs_reference = True
    figures = ("reward_margin", "reward_accuracy", "reward_chosen")
    reads: tuple[str, ...] = (
        "loss_type",
        "beta",
        "pref_loss_ratio",
        "sft_loss_ratio",
        "normalize_logps",
    )
    #: Whether a reward is a mean over the answer's tokens, and not their sum.
    goes_by_token = False

    def pair_losses(self, lead: Tensor) -> Tensor:
        """Each pair's loss, from how far the chosen answer's reward is ahead of the other's."""
        raise NotImplementedError

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return self.pair_losses(chosen - rejected)

    def offsets(self, batch: Batch) -> NDArray[Any]:
        """For each pair, the lead that it must have before it counts as ahead."""
        return np.zeros(len(batch.rows))

    def sft_weight(self) -> float:
        return self.settings.sft_loss_ratio

    def notes(self) -> list[str]:
        if self.goes_by_token or self.settings.normalize_logps is not None:
            return []
        return ["normalize_logps is off, as in TRL and PaddleFormers. ERNIEKit's default is true."]

    def smoothed(self, logit: Tensor) -> Tensor:
        """The logistic loss, where a share `label_smoothing` of preferences is wrong."""
        doubt = self.settings.label_smoothing
        return (1 - doubt) * softplus(-logit) + doubt * softplus(logit)

    def add_references(
        self, initial: Model, batches: Iterable[PlannedBatch], whole: Dataset | None = None
    ) -> None:
        def score(batch: Batch) -> NDArray[Any]:
            return measured(initial, batch.forest, side_lengths(batch.forest))

        self.references.add(batches, score, whole)

    def weights(self, lengths: NDArray[Any]) -> NDArray[Any]:
        """[pairs, 2], from the answers' lengths in tokens."""
        if self.goes_by_token:
            return 1 / lengths
        if self.settings.normalize_logps:
            return lengths.mean(1, keepdims=True) / lengths
        return np.ones(lengths.shape)

    def targets(self, batch: Batch) -> NDArray[Any] | None:
        if not batch.rows:
            return None
        weights = self.weights(side_lengths(batch.forest))
        initial = self.references.of(batch) if self.needs_reference else 0 * weights
        return np.stack([initial, weights, np.outer(self.offsets(batch), (1, 0))], dtype=np.float32)

    def sums(self, scores: Tensor, batch: Batch, targets: Tensor | None) -> Tensor:
        if targets is None:
            return scores.sum() * paddle.zeros([6])
        with paddle.amp.auto_cast(False):
            policy = totals(scores, side_lengths(batch.forest))
            rewards = (policy - targets[0]) * targets[1]
            owed = rewards - targets[2]
            chosen, rejected = (self.settings.beta * rewards.detach()[:, side] for side in (0, 1))
            correct = (chosen > rejected).astype("float32")
            losses = self.losses(owed[:, 0], owed[:, 1])
            parts = (losses, -policy[:, 0], chosen - rejected, correct, chosen, rejected)
            return paddle.stack([part.sum() for part in parts])

    def metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        means = [sums[part] * (1 / counts["samples"]) for part in range(6)]
        sft_term = sums[1] * (self.sft_weight() / counts["chosen_tokens"])
        return {
            "loss": means[0] * self.settings.pref_loss_ratio + sft_term,
            "reward_margin": means[2],
            "reward_accuracy": means[3],
            "reward_chosen": means[4],
            "reward_rejected": means[5],
        }


def softplus(values: Tensor) -> Tensor:
    """log(1 + exp(values)). XPU has neither this nor `log_sigmoid` as a kernel."""
    return paddle.logsumexp(paddle.stack([paddle.zeros_like(values), values], axis=1), axis=1)


#: ERNIEKit adds this to a gap, so that a tie has a logarithm.
_SMALLEST_GAP = 1e-6


class DPO(PreferenceLoss):
    """The original DPO loss, and its form with an offset (ODPO)."""

    def pair_losses(self, lead: Tensor) -> Tensor:
        return self.smoothed(self.settings.beta * lead)

    def check(self, dataset: Dataset) -> None:
        for source in dataset.sources if self.settings.offset_alpha else ():
            values, samples = source.index.values, source.samples
            sound = values["first_piece"][values["value"] >= 0]
            if len(faulty := samples[~np.isin(samples["first_piece"], sound)]):
                raise DataError(
                    f"{source.index.files[faulty[0]['file']]}:{faulty[0]['line']}: offset_alpha "
                    "needs a gap in scores that is not negative, which is lacking in "
                    f"{counted(len(faulty), 'row')}. Give score_chosen and score_rejected, or "
                    "score_delta, without a comma that may mark thousands. Or set offset_alpha "
                    "to 0."
                )

    def scores_digest(self, dataset: Dataset) -> str | None:
        if not self.settings.offset_alpha:
            return None
        return xxh3_128_hexdigest(b"".join(s.index.values.tobytes() for s in dataset.sources))

    def offsets(self, batch: Batch) -> NDArray[Any]:
        if not self.settings.offset_alpha:
            return super().offsets(batch)
        gaps = [row.score_gap for row in batch.rows]
        factor = self.settings.offset_alpha / self.settings.beta
        return factor * np.log(np.add(gaps, _SMALLEST_GAP))


class IPO(PreferenceLoss):
    """IPO: the lead per token is drawn to a fixed value, and not pushed without end."""

    goes_by_token = True

    def pair_losses(self, lead: Tensor) -> Tensor:
        return (lead - 1 / (2 * self.settings.beta)).square()


class Hinge(PreferenceLoss):
    """The hinge loss of SLiC: a pair that is far enough ahead is left alone."""

    def pair_losses(self, lead: Tensor) -> Tensor:
        return relu(1 - self.settings.beta * lead)


# WAS-MODULE-DOC DPO-Positive, in ERNIEKit's form: a penalty where the chosen answer has become
# less likely.


class DPOP(PreferenceLoss):
    reads = (*PreferenceLoss.reads, "dpop_lambda")

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        penalty = self.settings.dpop_lambda * relu(-chosen)
        return softplus(self.settings.beta * (rejected - chosen)) + penalty


class SPPOHard(PreferenceLoss):
    """SPPO with hard labels: each answer's reward is drawn to its own fixed value."""

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        aim = 0.5 / self.settings.beta
        return (chosen - aim).square() + (rejected + aim).square()


# WAS-MODULE-DOC Noise-contrastive alignment, which holds each reward in place, and not only their
# difference.


class NCAPair(PreferenceLoss):
    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        good, bad = self.settings.beta * chosen, self.settings.beta * rejected
        return softplus(-good) + 0.5 * (softplus(good) + softplus(bad))


# WAS-MODULE-DOC KTO on pairs: each answer is measured against the mean reward of the other side.
#
# ERNIEKit takes those means over a batch. Here they are over the step, whatever its layout.


class KTOPair(PreferenceLoss):
    needs_survey = True

    def survey(self, model: Model, batches: Iterable[Batch]) -> None:
        def rewards_of(batch: Batch) -> np.ndarray:
            lengths = side_lengths(batch.forest)
            policy = measured(model, batch.forest, lengths)
            return (policy - self.references.of(batch)) * self.weights(lengths)

        rewards, beta = pooled(map(rewards_of, batches), self.dims), self.settings.beta
        means = rewards.mean(0)
        self._levels: list[float] = means.clip(min=0).tolist()
        # Every reward moves its side's mean, and with that the losses of the whole other side.
        gaps = beta * (rewards[:, ::-1] - self._levels)
        steepness = (1 - np.tanh(gaps / 2) ** 2).mean(0) / 4
        self._slopes: list[float] = (beta * steepness * (-1, 1) * (means > 0)).tolist()

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        beta, (of_chosen, of_rejected) = self.settings.beta, self._levels
        own = sigmoid(beta * (of_rejected - chosen)) + sigmoid(beta * (rejected - of_chosen))
        sloped = self._slopes[0] * chosen + self._slopes[1] * rejected
        return 0.5 * (own + (sloped - sloped.detach()))


class SimPO(PreferenceLoss):
    """SimPO: log-probabilities per token, with a margin and no reference."""

    needs_reference = False
    goes_by_token = True
    reads = (*PreferenceLoss.reads, "simpo_gamma")

    def pair_losses(self, lead: Tensor) -> Tensor:
        return self.smoothed(self.settings.beta * lead - self.settings.simpo_gamma)


#: Float32 cannot tell a smaller doubt from none, whose odds would be infinite.
_LEAST_DOUBT = 1e-7


class OddsRatio(PreferenceLoss):
    """The odds ratio of the two answers' mean tokens, with no reference. ERNIEKit calls it `or`."""

    needs_reference = False
    goes_by_token = True
    reads = tuple(key for key in PreferenceLoss.reads if key != "beta")

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return softplus(_log_odds(rejected) - _log_odds(chosen))


def _log_odds(log_probability: Tensor) -> Tensor:
    return log_probability - (1 - log_probability.exp()).clip(min=_LEAST_DOUBT).log()


class ORPO(OddsRatio):
    """ORPO: the SFT loss on the chosen answer, and `beta` times the odds ratio's."""

    reads = (*OddsRatio.reads, "beta")

    def notes(self) -> list[str]:
        if self.settings.beta == 1:
            return []
        return ["orpo weighs the odds ratio by beta, as in TRL. For ERNIEKit's, set beta to 1."]

    def sft_weight(self) -> float:
        return self.settings.sft_loss_ratio or 1.0

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return self.settings.beta * super().losses(chosen, rejected)
