"""What the losses on a chosen and a rejected answer have in common."""

from collections import Counter
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.data.batches.stream import Batch
from erniekit.losses.loss import Loss
from erniekit.losses.pairs import side_lengths, side_totals


class PreferenceLoss(Loss):
    """An answer's reward is its log-probability, less its reference, times its weight."""

    needs_reference = True
    figures = ("reward_margin", "reward_accuracy", "reward_chosen")

    def weights(self, lengths: NDArray[Any]) -> NDArray[Any]:
        """[pairs, 2], from the answers' lengths in tokens."""
        return np.ones(lengths.shape)

    def pair_losses(self, lead: Tensor) -> Tensor:
        """Each pair's loss, from how far the chosen answer's reward is ahead of the other's."""
        raise NotImplementedError

    def smoothed(self, logit: Tensor) -> Tensor:
        """The logistic loss, where a share `label_smoothing` of preferences is wrong."""
        doubt = self.settings.label_smoothing
        return (1 - doubt) * _softplus(-logit) + doubt * _softplus(logit)

    def targets(self, batch: Batch) -> NDArray[Any] | None:
        if not batch.keys:
            return None
        weights = self.weights(side_lengths(batch.forest))
        initial = self.references.of(batch.keys) if self.needs_reference else 0 * weights
        return np.stack([initial, weights]).astype(np.float32)

    def sums(self, scores: Tensor, batch: Batch, targets: Tensor | None) -> Tensor:
        if targets is None:
            return scores.sum() * paddle.zeros([6])
        with paddle.amp.auto_cast(False):
            policy = side_totals(scores, batch.forest)
            rewards = (policy - targets[0]) * targets[1]
            lead = rewards[:, 0] - rewards[:, 1]
            margin = self.settings.beta * lead
            correct = (margin.detach() > 0).astype("float32")
            sides = (self.settings.beta * rewards.detach()[:, side] for side in (0, 1))
            parts = (self.pair_losses(lead), -policy[:, 0], margin, correct, *sides)
            return paddle.stack([part.sum() for part in parts])

    def metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        means = [sums[part] * (1 / counts["samples"]) for part in range(6)]
        sft_term = sums[1] * (self.settings.sft_loss_ratio / counts["chosen_tokens"])
        return {
            "loss": means[0] + sft_term,
            "reward_margin": means[2],
            "reward_accuracy": means[3],
            "reward_chosen": means[4],
            "reward_rejected": means[5],
        }


def _softplus(values: Tensor) -> Tensor:
    """log(1 + exp(values)). XPU has neither this nor `log_sigmoid` as a kernel."""
    return paddle.logsumexp(paddle.stack([paddle.zeros_like(values), values], axis=1), axis=1)
