"""The KTO loss, on answers that are labelled as desirable or not."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn.functional import sigmoid

from erniekit.data.batching.forest import (
    IGNORE,
    Forest,
    PlacedSequence,
    forest_of,
    placed_sequences,
)
from erniekit.data.batching.loader import Batch
from erniekit.data.index.dataset import Dataset, IndexedSource
from erniekit.losses.base import Loss, pooled
from erniekit.losses.reference_logprobs import keys_of, measured, piece_lengths, totals
from erniekit.models.model import Model

# WAS-MODULE-DOC Each row's prompt with another row's answer, on which KTO measures how far a model
# has drifted.
#
# A row's partner is the one before it in the order of digests, within its source and split. So it
# depends on the data alone, and neighbours in a file, which often share a prompt, are no partners.


_ODD = np.uint64(0x9E3779B97F4A7C15)


def mismatched(batch: Batch) -> Forest:
    """Its prompts share as the batch's do."""
    packs = [[[_strand(batch.dataset, entry)] for entry in pack] for pack in batch.packs]
    return forest_of(batch.dataset, packs, len(batch.forest.labels))


def partner_keys(source: IndexedSource, digests: Any) -> NDArray[np.uint64]:
    """For each of these rows, what its partner adds to the key of its references."""
    known, _ = source.by_digest
    return known[np.searchsorted(known, digests) - 1] * _ODD


def _strand(dataset: Dataset, entry: Any) -> PlacedSequence:
    source, own = dataset.sources[entry["source"]], placed_sequences(dataset, entry)[0]
    index, (digests, samples) = source.index, source.by_digest
    partner = index.samples[samples[np.searchsorted(digests, entry["digest"]) - 1]]
    branch = index.branches[index.pieces[partner["first_piece"]]["first_branch"]]
    start, end, stop = index.spans[branch["first_span"]].tolist()
    length = int(np.argmax(own.labels != IGNORE)) + 1
    answer = np.append(index.tokens[branch["first_token"] :][start:end], np.uint32(stop))
    answer = answer[: dataset.recipe.settings.max_seq_len - length]
    return own._replace(
        tokens=np.concatenate([own.tokens[:length], answer]),
        labels=np.concatenate([np.full(length - 1, IGNORE), answer, [IGNORE]]).astype(np.int64),
        sightings=[one for one in own.sightings if one.start < length],
    )


# WAS-MODULE-DOC KTO: a good answer is pushed above a level, and a bad one below it.
#
# The level is how much likelier the model has made answers that belong to other prompts. TRL takes
# it over a batch. Here it is over the step, whatever its layout.


class KTO(Loss):
    """A row's references are those of its own answer, and of its partner's."""

    needs_reference = needs_survey = True
    figures = ("reward_margin", "reward_chosen")
    reads = ("beta", "desirable_weight", "undesirable_weight", "sft_loss_ratio")

    def add_references(
        self, initial: Model, batches: Iterable[Batch], whole: Dataset | None = None
    ) -> None:
        def score(batch: Batch) -> NDArray[Any]:
            return np.stack([_scores(initial, f) for f in (batch.forest, mismatched(batch))], 1)

        every = whole and np.concatenate(
            [s.label_digests ^ partner_keys(s, s.samples["digest"]) for s in whole.sources]
        )
        self.references.add(batches, _keys, score, every)

    def survey(self, model: Model, batches: Iterable[Batch]) -> None:
        drifts = (
            _scores(model, mismatched(batch)) - self.references.of(_keys(batch))[:, 1]
            for batch in batches
        )
        self._level = max(0.0, float(pooled(drifts).mean()))

    def targets(self, batch: Batch) -> NDArray[Any] | None:
        if not batch.keys:
            return None
        is_good = np.concatenate(batch.packs)["trained_chosen"] > 0
        weights = np.where(
            is_good, self.settings.desirable_weight, self.settings.undesirable_weight
        )
        initial = self.references.of(_keys(batch))[:, 0]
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


def _keys(batch: Batch) -> list[int]:
    partners = [
        int(partner_keys(batch.dataset.sources[source], pack["digest"][[place]])[0])
        for pack in batch.packs
        for place, source in enumerate(pack["source"])
    ]
    return [own ^ partner for own, partner in zip(keys_of(batch), partners)]
