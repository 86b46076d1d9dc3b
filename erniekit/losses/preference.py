"""The DPO loss and its variants (IPO, SimPO, ORPO and others), on chosen and rejected answers.

`PreferenceLoss` turns logprobs into rewards. The ten formulas follow it, one class for each
`loss_type`.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn.functional import relu, sigmoid
from xxhash import xxh3_128_hexdigest

from erniekit.data.batching.batch import Batch
from erniekit.data.index.dataset import Dataset
from erniekit.errors import DataError
from erniekit.losses.base import Loss, gather_rows
from erniekit.losses.reference_logprobs import compute_logprobs, pair_lengths, sum_by_answer
from erniekit.models.model import Model
from erniekit.utils.text import counted

#: ERNIEKit adds this to a gap in scores, so that a tie has a logarithm.
_SCORE_GAP_EPSILON = 1e-6
#: The floor of 1 - p. Float32 cannot tell less from 0, which would make the odds infinite.
_ODDS_EPSILON = 1e-7


class _Sums(NamedTuple):
    """The entries of the vector that `PreferenceLoss.sums` returns. Each is a sum over pairs."""

    loss: Any
    chosen_nll: Any
    reward_margin: Any
    correct: Any
    reward_chosen: Any
    reward_rejected: Any


class PreferenceLoss(Loss):
    """The base class of losses on a chosen and a rejected answer.

    An answer's reward is its logprob, less the reference model's, times its length weight. Only the
    logged rewards include `beta`. A subclass gives `pair_losses`, or `losses` if it needs the two
    rewards apart.
    """

    needs_reference = True
    best_model_metrics = ("reward_margin", "reward_accuracy", "reward_chosen")
    used_settings: tuple[str, ...] = (
        "loss_type",
        "beta",
        "pref_loss_ratio",
        "sft_loss_ratio",
        "normalize_logps",
    )
    #: Whether a reward is the mean over the answer's tokens, and not their sum.
    length_normalized = False

    def pair_losses(self, margin: Tensor) -> Tensor:
        """Return each pair's loss, from its chosen reward less its rejected reward."""
        raise NotImplementedError

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Return each pair's loss, from its two rewards."""
        return self.pair_losses(chosen - rejected)

    def offsets(self, batch: Batch) -> NDArray[Any]:
        """Return the margin that each pair must have before its chosen answer counts as ahead."""
        return np.zeros(len(batch.rows))

    def sft_weight(self) -> float:
        """Return the weight of the SFT loss on the chosen answers."""
        return self.args.sft_loss_ratio

    def logistic_loss(self, logit: Tensor) -> Tensor:
        """Return -log(sigmoid(logit)), where a share `label_smoothing` of preferences is wrong."""
        smoothing = self.args.label_smoothing
        return (1 - smoothing) * softplus(-logit) + smoothing * softplus(logit)

    def length_weights(self, lengths: NDArray[Any]) -> NDArray[Any]:
        """Return the factor on each answer's logprob, [pairs, 2], from its length in tokens."""
        if self.length_normalized:
            return 1 / lengths
        if self.args.normalize_logps:
            return lengths.mean(1, keepdims=True) / lengths
        return np.ones(lengths.shape)

    def row_logprobs(self, model: Model, batch: Batch) -> NDArray[Any]:
        return compute_logprobs(model, batch.forest, pair_lengths(batch.forest))

    def targets(self, batch: Batch) -> NDArray[Any] | None:
        """Return the reference logprobs, length weights and offsets, as [3, pairs, 2]."""
        if not batch.rows:
            return None
        weights = self.length_weights(pair_lengths(batch.forest))
        reference = self.references.get(batch) if self.needs_reference else np.zeros_like(weights)
        offsets = np.outer(self.offsets(batch), (1, 0))  # Only on the chosen side.
        return np.stack([reference, weights, offsets], dtype=np.float32)

    def sums(self, logprobs: Tensor, batch: Batch, targets: Tensor | None) -> Tensor:
        if targets is None:  # A batch of padding, which still needs a backward pass.
            return logprobs.sum() * paddle.zeros([len(_Sums._fields)])
        with paddle.amp.auto_cast(False):
            reference, weights, offsets = targets[0], targets[1], targets[2]
            policy = sum_by_answer(logprobs, pair_lengths(batch.forest))
            rewards = (policy - reference) * weights
            shifted = rewards - offsets
            chosen, rejected = (self.args.beta * rewards.detach()[:, side] for side in (0, 1))
            by_pair = _Sums(
                loss=self.losses(shifted[:, 0], shifted[:, 1]),
                chosen_nll=-policy[:, 0],
                reward_margin=chosen - rejected,
                correct=(chosen > rejected).astype("float32"),
                reward_chosen=chosen,
                reward_rejected=rejected,
            )
            return paddle.stack([values.sum() for values in by_pair])

    def metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        total = _Sums(*(sums[n] for n in range(len(_Sums._fields))))
        per_pair = 1 / counts["samples"]
        sft_term = total.chosen_nll * (self.sft_weight() / counts["chosen_tokens"])
        return {
            "loss": total.loss * per_pair * self.args.pref_loss_ratio + sft_term,
            "reward_margin": total.reward_margin * per_pair,
            "reward_accuracy": total.correct * per_pair,
            "reward_chosen": total.reward_chosen * per_pair,
            "reward_rejected": total.reward_rejected * per_pair,
        }


class DPOLoss(PreferenceLoss):
    """`sigmoid`: the original DPO loss, and with `offset_alpha` its form with an offset (ODPO)."""

    def pair_losses(self, margin: Tensor) -> Tensor:
        return self.logistic_loss(self.args.beta * margin)

    def offsets(self, batch: Batch) -> NDArray[Any]:
        if not self.args.offset_alpha:
            return super().offsets(batch)
        gaps = [row.score_gap for row in batch.rows]
        factor = self.args.offset_alpha / self.args.beta
        return factor * np.log(np.add(gaps, _SCORE_GAP_EPSILON))

    def check(self, dataset: Dataset) -> None:
        """With an offset, raise unless every pair has a gap in scores that is not negative."""
        if not self.args.offset_alpha:
            return
        for source in dataset.sources:
            values, samples = source.index.values, source.samples
            valid = values["first_piece"][values["value"] >= 0]
            faulty = samples[~np.isin(samples["first_piece"], valid)]
            if len(faulty):
                raise DataError(
                    f"{source.index.files[faulty[0]['file']]}:{faulty[0]['line']}: offset_alpha "
                    "needs a gap in scores that is not negative, which is lacking in "
                    f"{counted(len(faulty), 'row')}. Give score_chosen and score_rejected, or "
                    "score_delta, without a comma that may mark thousands. Or set offset_alpha "
                    "to 0."
                )

    def scores_digest(self, dataset: Dataset) -> str | None:
        if not self.args.offset_alpha:
            return None
        return xxh3_128_hexdigest(b"".join(s.index.values.tobytes() for s in dataset.sources))


class IPOLoss(PreferenceLoss):
    """`ipo`: the margin per token is drawn to a fixed value, and not pushed without end."""

    length_normalized = True

    def pair_losses(self, margin: Tensor) -> Tensor:
        return (margin - 1 / (2 * self.args.beta)).square()


class HingeLoss(PreferenceLoss):
    """`hinge`: the loss of SLiC, which leaves a pair alone once its margin is large enough."""

    def pair_losses(self, margin: Tensor) -> Tensor:
        return relu(1 - self.args.beta * margin)


class SimPOLoss(PreferenceLoss):
    """`simpo`: logprobs per token, with a target margin and no reference model."""

    needs_reference = False
    length_normalized = True
    used_settings = (*PreferenceLoss.used_settings, "simpo_gamma")

    def pair_losses(self, margin: Tensor) -> Tensor:
        return self.logistic_loss(self.args.beta * margin - self.args.simpo_gamma)


class DPOPLoss(PreferenceLoss):
    """`dpop`: DPO-Positive in ERNIEKit's form, with a penalty on a negative chosen reward."""

    used_settings = (*PreferenceLoss.used_settings, "dpop_lambda")

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        penalty = self.args.dpop_lambda * relu(-chosen)
        return softplus(self.args.beta * (rejected - chosen)) + penalty


class SPPOHardLoss(PreferenceLoss):
    """`sppo_hard`: SPPO with hard labels, which draws each reward to its own fixed value."""

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        target = 0.5 / self.args.beta
        return (chosen - target).square() + (rejected + target).square()


class NCAPairLoss(PreferenceLoss):
    """`nca_pair`: noise-contrastive alignment, which anchors each reward, not only their margin."""

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        chosen, rejected = self.args.beta * chosen, self.args.beta * rejected
        return softplus(-chosen) + 0.5 * (softplus(chosen) + softplus(rejected))


class OddsRatioLoss(PreferenceLoss):
    """`or`: the odds ratio of the two answers' logprobs per token, with no reference model."""

    needs_reference = False
    length_normalized = True
    used_settings = tuple(key for key in PreferenceLoss.used_settings if key != "beta")

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return softplus(_log_odds(rejected) - _log_odds(chosen))


class ORPOLoss(OddsRatioLoss):
    """`orpo`: the SFT loss on the chosen answer, plus `beta` times the odds ratio loss."""

    used_settings = (*OddsRatioLoss.used_settings, "beta")

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return self.args.beta * super().losses(chosen, rejected)

    def sft_weight(self) -> float:
        return self.args.sft_loss_ratio or 1.0

    def notes(self) -> list[str]:
        if self.args.beta == 1:
            return []
        return ["orpo weighs the odds ratio by beta, as in TRL. For ERNIEKit's, set beta to 1."]


class KTOPairLoss(PreferenceLoss):
    """`kto_pair`: KTO on pairs. Each answer's baseline is the mean reward of the other side.

    ERNIEKit takes those means over a batch. Here they are over the step, whatever its layout.
    """

    needs_prepass = True

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        beta = self.args.beta
        chosen_kl, rejected_kl = self._kl
        loss = sigmoid(beta * (rejected_kl - chosen)) + sigmoid(beta * (rejected - chosen_kl))
        # A term whose value is 0 adds the gradient that flows through the two baselines.
        surrogate = self._kl_grads[0] * chosen + self._kl_grads[1] * rejected
        return 0.5 * (loss + (surrogate - surrogate.detach()))

    def prepass(self, model: Model, batches: Iterable[Batch]) -> None:
        """Compute each side's baseline over the step, and the loss's gradient by it."""

        def compute_rewards(batch: Batch) -> np.ndarray:
            log_ratios = self.row_logprobs(model, batch) - self.references.get(batch)
            return log_ratios * self.length_weights(pair_lengths(batch.forest))

        beta = self.args.beta
        rewards = gather_rows(map(compute_rewards, batches), self.dims)
        means = rewards.mean(0)
        self._kl: list[float] = means.clip(min=0).tolist()
        # Every reward moves its side's mean, and with that the losses of the whole other side.
        logits = beta * (rewards[:, ::-1] - self._kl)
        sigmoid_grads = (1 - np.tanh(logits / 2) ** 2).mean(0) / 4
        self._kl_grads = np.where(means > 0, beta * sigmoid_grads * (-1, 1), 0).tolist()


def softplus(values: Tensor) -> Tensor:
    """Return log(1 + exp(values)). XPU has neither this nor `log_sigmoid` as a kernel."""
    return paddle.logsumexp(paddle.stack([paddle.zeros_like(values), values], axis=1), axis=1)


def _log_odds(logprob: Tensor) -> Tensor:
    return logprob - (1 - logprob.exp()).clip(min=_ODDS_EPSILON).log()
