"""The KTO loss: a desirable answer is pushed above a baseline, and an undesirable one below it.

The baseline estimates the KL divergence from the reference model, on prompts that are paired with
other rows' answers. TRL takes it over a batch. Here it is over the step, whatever its layout.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn.functional import sigmoid

from erniekit.data.batching.batch import Batch
from erniekit.data.batching.forest import IGNORE_INDEX, Forest, PlacedSequence, build_forest
from erniekit.losses.base import Loss, gather_rows
from erniekit.losses.reference_logprobs import answer_lengths, compute_logprobs, sum_by_answer
from erniekit.models.model import Model


class _Sums(NamedTuple):
    """The entries of the vector that `KTOLoss.sums` returns. Each is a sum over rows."""

    loss: Any
    desirable_nll: Any
    kl: Any
    reward_chosen: Any
    reward_rejected: Any


class KTOLoss(Loss):
    """KTO. A row has two reference logprobs: of its own answer, and of the mismatched one."""

    needs_reference = needs_prepass = True
    best_model_metrics = ("reward_margin", "reward_chosen")
    used_settings = ("beta", "desirable_weight", "undesirable_weight", "sft_loss_ratio")

    def row_logprobs(self, model: Model, batch: Batch) -> NDArray[Any]:
        forests = batch.forest, mismatched_forest(batch)
        return np.stack([_logprobs(model, forest) for forest in forests], 1)

    def prepass(self, model: Model, batches: Iterable[Batch]) -> None:
        """Estimate the KL baseline over the whole step."""
        log_ratios = (
            _logprobs(model, mismatched_forest(batch)) - self.references.get(batch)[:, 1]
            for batch in batches
        )
        self._kl = max(0.0, float(gather_rows(log_ratios, self.dims).mean()))

    def targets(self, batch: Batch) -> NDArray[Any] | None:
        """Return the reference logprobs, the weights, and 1 for a desirable row, as [3, rows]."""
        if not batch.rows:
            return None
        is_desirable = np.array([row.is_desirable for row in batch.rows])
        weights = np.where(is_desirable, self.args.desirable_weight, self.args.undesirable_weight)
        reference = self.references.get(batch)[:, 0]
        return np.stack([reference, weights, is_desirable], dtype=np.float32)

    def sums(self, logprobs: Tensor, batch: Batch, targets: Tensor | None) -> Tensor:
        if targets is None:  # A batch of padding, which still needs a backward pass.
            return logprobs.sum() * paddle.zeros([len(_Sums._fields)])
        with paddle.amp.auto_cast(False):
            reference, weights, is_desirable = targets[0], targets[1], targets[2]
            policy = sum_by_answer(logprobs, answer_lengths(batch.forest))
            rewards = self.args.beta * (policy - reference)
            above_baseline = rewards - self.args.beta * self._kl
            desirable_rewards = rewards.detach() * is_desirable
            by_row = _Sums(
                loss=weights * sigmoid(above_baseline * (1 - 2 * is_desirable)),
                desirable_nll=-policy * is_desirable,
                kl=paddle.full_like(is_desirable, self._kl),
                reward_chosen=desirable_rewards,
                reward_rejected=rewards.detach() - desirable_rewards,
            )
            return paddle.stack([values.sum() for values in by_row])

    def metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        total = _Sums(*(sums[n] for n in range(len(_Sums._fields))))
        rows, desirable = counts["samples"], counts["chosen_samples"]
        sft_weight = self.args.sft_loss_ratio / max(1, counts["chosen_tokens"])
        loss = total.loss * (1 / rows) + total.desirable_nll * sft_weight
        metrics = {"loss": loss, "reward_kl": total.kl * (1 / rows)}
        if desirable:
            metrics["reward_chosen"] = total.reward_chosen * (1 / desirable)
        if desirable < rows:
            metrics["reward_rejected"] = total.reward_rejected * (1 / (rows - desirable))
        if 0 < desirable < rows:
            metrics["reward_margin"] = metrics["reward_chosen"] - metrics["reward_rejected"]
        return metrics


def mismatched_forest(batch: Batch) -> Forest:
    """Lay out each row's prompt with another row's answer. Prompts share as the batch's do."""
    rows = iter(batch.rows)
    limit = batch.pack_format.max_seq_len
    packs = [
        [[_with_answer(group[0], next(rows).mismatched_answer, limit)] for group in pack]
        for pack in batch.packs
    ]
    return build_forest(packs, batch.pack_format, len(batch.forest.labels))


def _with_answer(sequence: PlacedSequence, answer: Any, max_seq_len: int) -> PlacedSequence:
    """Replace a sequence's answer with the tokens `answer`, cut to fit."""
    prompt_length = int(np.argmax(sequence.labels != IGNORE_INDEX)) + 1
    answer = answer[: max_seq_len - prompt_length]
    labels = np.concatenate([np.full(prompt_length - 1, IGNORE_INDEX), answer, [IGNORE_INDEX]])
    return sequence._replace(
        tokens=np.concatenate([sequence.tokens[:prompt_length], answer]),
        labels=labels.astype(np.int64),
        image_spans=[span for span in sequence.image_spans if span.start < prompt_length],
    )


def _logprobs(model: Model, forest: Forest) -> NDArray[Any]:
    return compute_logprobs(model, forest, answer_lengths(forest))
