"""What the losses on a chosen and a rejected answer have in common."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.data.batches.stream import Batch
from erniekit.data.index.dataset import Dataset
from erniekit.losses.loss import Loss
from erniekit.losses.pairs import measured, side_lengths, totals
from erniekit.losses.references import keys_of
from erniekit.models.model import Model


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
        return np.zeros(len(batch.keys))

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
        self, initial: Model, batches: Iterable[Batch], whole: Dataset | None = None
    ) -> None:
        def score(batch: Batch) -> NDArray[Any]:
            return measured(initial, batch.forest, side_lengths(batch.forest))

        every = whole and np.concatenate([source.label_digests for source in whole.sources])
        self.references.add(batches, keys_of, score, every)

    def weights(self, lengths: NDArray[Any]) -> NDArray[Any]:
        """[pairs, 2], from the answers' lengths in tokens."""
        if self.goes_by_token:
            return 1 / lengths
        if self.settings.normalize_logps:
            return lengths.mean(1, keepdims=True) / lengths
        return np.ones(lengths.shape)

    def targets(self, batch: Batch) -> NDArray[Any] | None:
        if not batch.keys:
            return None
        weights = self.weights(side_lengths(batch.forest))
        initial = self.references.of(keys_of(batch)) if self.needs_reference else 0 * weights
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
