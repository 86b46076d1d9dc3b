"""Scoring a model on the evaluation data, source by source. Every row counts once."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from erniekit import distributed
from erniekit.data.batches.plan import Plan
from erniekit.data.batches.stream import Batch, Position, Stream
from erniekit.data.index.dataset import Dataset
from erniekit.losses.preference import Objective, PreferenceLoss
from erniekit.losses.references import add_references
from erniekit.models.decoder import Decoder
from erniekit.readers.base import BaseReader


class Evaluation:
    def __init__(self, reader: BaseReader, objective: Objective, max_batches: int) -> None:
        self._reader, self._objective = reader, objective
        self._max_batches = max_batches if max_batches > 0 else None
        whole = reader.as_stream()
        self.dataset = whole.plan.dataset
        self._feeds = {
            source.name: Stream(
                Plan(Dataset([source], self.dataset.recipe), seed=0, split="eval"), whole.geometry
            )
            for source in self.dataset.sources
            if len(source)
        }

    def add_references(self, initial: Decoder) -> None:
        assert isinstance(self._objective, PreferenceLoss)
        for feed in self._feeds.values():
            dataset = feed.plan.dataset
            add_references(self._objective, initial, self._reader, dataset, self._batches(feed))

    def run(self, decoder: Decoder) -> dict[str, Any]:
        """`eval_loss` and `trained_tokens` over all sources, and under `sources` for each."""
        decoder.eval()
        results = {name: self._source(decoder, feed) for name, feed in self._feeds.items()}
        sums, counts = zip(*results.values())
        by_source = {name: self._metrics(*result) for name, result in results.items()}
        return self._metrics(sum(sums), sum(counts, Counter())) | {"sources": by_source}

    def _batches(self, feed: Stream) -> Iterator[Batch]:
        return itertools.islice(feed.batches(Position()), self._max_batches)

    def _source(self, decoder: Decoder, feed: Stream) -> tuple[Any, Counter[str]]:
        sums: Any = 0
        counts: Counter[str] = Counter()
        for batch in self._batches(feed):  # Without accumulation, each is a step of its own.
            counts += batch.step.counts
            with paddle.no_grad():
                scores = decoder(batch.forest)
                own = self._objective.sums(scores, batch)
            sums += own.numpy().astype(np.float64)
        return np.sum(distributed.exchange(sums.tolist()), axis=0), counts

    def _metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        metrics = self._objective.metrics(sums, counts)
        named = {f"eval_{name}": float(value) for name, value in metrics.items()}
        return named | {"trained_tokens": counts["tokens"]}


def describe(result: dict[str, Any]) -> str:
    text = f"{result['eval_loss']:.4f} over {result['trained_tokens']:,} tokens"
    if "eval_reward_accuracy" in result:
        text += f", reward accuracy {result['eval_reward_accuracy']:.0%}"
        text += f", margin {result['eval_reward_margin']:.4f}"
    sources = result.get("sources", {})
    parts = [f"\n  {name}: {describe(own)}" for name, own in sources.items() if len(sources) > 1]
    return text + "".join(parts)
