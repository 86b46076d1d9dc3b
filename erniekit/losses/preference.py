"""The losses. Each is sums over a batch, divided by counts that the plan knows for the whole step.

So no split into batches, packs or ranks can change a loss or its gradient.
"""

from collections import Counter
from typing import Any, Protocol

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn.functional import log_sigmoid

from erniekit.config import FinetuningArguments
from erniekit.data.batches.forest import IGNORE
from erniekit.data.batches.stream import Batch


class Objective(Protocol):
    def sums(self, log_probabilities: Tensor, batch: Batch) -> Tensor:
        """A vector that adds up over batches, from the labels' log-probabilities."""

    def metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        """`loss`, and whatever else is logged. Linear in `sums`."""


def objective_of(run: FinetuningArguments) -> Objective:
    return PreferenceLoss(run) if run.stage == "DPO" else TokenLoss()


class TokenLoss:
    def sums(self, log_probabilities: Tensor, batch: Batch) -> Tensor:
        return -log_probabilities.sum(keepdim=True)

    def metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        return {"loss": sums[0] / counts["tokens"]}


class Pairs:
    """Where the pairs of a batch are among its labels."""

    def __init__(self, batch: Batch) -> None:
        forest = batch.forest
        trained = forest.labels != IGNORE
        numbers = forest.piece_ids[trained]
        self.keys = batch.keys
        self._slots = 2 * numbers + forest.sides[trained]
        #: [pairs, 2]: trained tokens of the chosen and the rejected side.
        self.lengths = np.bincount(self._slots).reshape(-1, 2).astype(np.float32)

    def totals(self, log_probabilities: Tensor) -> Tensor:
        """[pairs, 2]: each side's log-probability."""
        sides = log_probabilities.split(self.lengths.astype(int).ravel().tolist())
        return paddle.stack([side.sum() for side in sides]).reshape([-1, 2])


class PreferenceLoss:
    def __init__(self, run: FinetuningArguments) -> None:
        self._run = run
        self.needs_reference = run.loss_type != "simpo"
        #: Pair key -> both sides' log-probabilities under the initial weights.
        self.reference: dict[int, NDArray[np.float32]] = {}

    def sums(self, log_probabilities: Tensor, batch: Batch) -> Tensor:
        run, pairs = self._run, Pairs(batch)
        if not pairs.keys:
            return log_probabilities.sum() * paddle.zeros([4])
        with paddle.amp.auto_cast(False):
            scores = policy = pairs.totals(log_probabilities)
            if self.needs_reference:
                scores = policy - paddle.to_tensor(
                    np.stack([self.reference[k] for k in pairs.keys])
                )
            if run.loss_type != "sigmoid":
                scores = scores / paddle.to_tensor(pairs.lengths)
            elif run.normalize_logps:
                scores = scores * paddle.to_tensor(
                    pairs.lengths.mean(1, keepdims=True) / pairs.lengths
                )
            lead = scores[:, 0] - scores[:, 1]
            margin = run.beta * lead
            if run.loss_type == "ipo":
                losses = (lead - 1 / (2 * run.beta)).square()
            else:
                logit = margin - (run.simpo_gamma if run.loss_type == "simpo" else 0)
                doubt = run.label_smoothing
                losses = -(1 - doubt) * log_sigmoid(logit) - doubt * log_sigmoid(-logit)
            correct = (margin.detach() > 0).astype("float32")
            return paddle.stack([losses.sum(), -policy[:, 0].sum(), margin.sum(), correct.sum()])

    def metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        sft_term = self._run.sft_loss_ratio * sums[1] / counts["chosen_tokens"]
        return {
            "loss": sums[0] / counts["samples"] + sft_term,
            "reward_margin": sums[2] / counts["samples"],
            "reward_accuracy": sums[3] / counts["samples"],
        }
