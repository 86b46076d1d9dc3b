"""The KTO loss: a desirable answer is pushed above a baseline, and an undesirable one below it.

The baseline estimates the KL divergence from the reference model, on prompts that are paired with
other rows' answers. TRL takes it over a batch. Here it is over the step, whatever its layout.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn.functional import sigmoid

from erniekit.data.batching.batch import Batch
from erniekit.data.batching.forest import (
    IGNORE,
    Forest,
    PlacedSequence,
    build_forest,
)
from erniekit.data.batching.loader import PlannedBatch
from erniekit.data.index.dataset import Dataset
from erniekit.losses.base import Loss, pooled
from erniekit.losses.reference_logprobs import measured, piece_lengths, totals
from erniekit.models.model import Model


def mismatched(batch: Batch) -> Forest:
    """Lay out each row's prompt with another row's answer. Prompts share as the batch's do."""
    rows, limit = iter(batch.rows), batch.pack_format.max_seq_len
    packs = [
        [[_with_answer(piece[0], next(rows).mismatched_answer, limit)] for piece in pack]
        for pack in batch.packs
    ]
    return build_forest(packs, batch.pack_format, len(batch.forest.labels))


def _with_answer(sequence: PlacedSequence, answer: Any, max_seq_len: int) -> PlacedSequence:
    prompt_length = int(np.argmax(sequence.labels != IGNORE)) + 1
    answer = answer[: max_seq_len - prompt_length]
    labels = np.concatenate([np.full(prompt_length - 1, IGNORE), answer, [IGNORE]])
    return sequence._replace(
        tokens=np.concatenate([sequence.tokens[:prompt_length], answer]),
        labels=labels.astype(np.int64),
        image_spans=[span for span in sequence.image_spans if span.start < prompt_length],
    )


class KTO(Loss):
    """A row's references are those of its own answer, and of its partner's."""

    needs_reference = needs_survey = True
    figures = ("reward_margin", "reward_chosen")
    reads = ("beta", "desirable_weight", "undesirable_weight", "sft_loss_ratio")

    def add_references(
        self, initial: Model, batches: Iterable[PlannedBatch], whole: Dataset | None = None
    ) -> None:
        def score(batch: Batch) -> NDArray[Any]:
            return np.stack([_scores(initial, f) for f in (batch.forest, mismatched(batch))], 1)

        self.references.add(batches, score, whole)

    def survey(self, model: Model, batches: Iterable[Batch]) -> None:
        drifts = (
            _scores(model, mismatched(batch)) - self.references.of(batch)[:, 1] for batch in batches
        )
        self._level = max(0.0, float(pooled(drifts, self.dims).mean()))

    def targets(self, batch: Batch) -> NDArray[Any] | None:
        if not batch.rows:
            return None
        is_good = np.array([row.is_desirable for row in batch.rows])
        weights = np.where(
            is_good, self.settings.desirable_weight, self.settings.undesirable_weight
        )
        initial = self.references.of(batch)[:, 0]
        return np.stack([initial, weights, is_good], dtype=np.float32)

    def sums(self, scores: Tensor, batch: Batch, targets: Tensor | None) -> Tensor:
        if targets is None:
            return scores.sum() * paddle.zeros([5])
        with paddle.amp.auto_cast(False):
            policy, is_good = totals(scores, piece_lengths(batch.forest)), targets[2]
            rewards = self.settings.beta * (policy - targets[0])
            above = rewards - self.settings.beta * self._level
            losses = targets[1] * sigmoid(above * (1 - 2 * is_good))
            good, level = rewards.detach() * is_good, paddle.full_like(is_good, self._level)
            parts = (losses, -policy * is_good, level, good, rewards.detach() - good)
            return paddle.stack([part.sum() for part in parts])

    def metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        rows, good = counts["samples"], counts["chosen_samples"]
        sft_term = sums[1] * (self.settings.sft_loss_ratio / max(1, counts["chosen_tokens"]))
        metrics = {"loss": sums[0] * (1 / rows) + sft_term, "reward_kl": sums[2] * (1 / rows)}
        if good:
            metrics["reward_chosen"] = sums[3] * (1 / good)
        if good < rows:
            metrics["reward_rejected"] = sums[4] * (1 / (rows - good))
        if 0 < good < rows:
            metrics["reward_margin"] = metrics["reward_chosen"] - metrics["reward_rejected"]
        return metrics


def _scores(model: Model, forest: Forest) -> NDArray[Any]:
    return measured(model, forest, piece_lengths(forest))
