"""Scoring a model on the evaluation data, source by source. Every row counts once."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle

from erniekit import distributed
from erniekit.data.batches.forest import IGNORE
from erniekit.data.batches.plan import Plan
from erniekit.data.batches.stream import Batch, Position, Stream
from erniekit.data.index.dataset import Dataset, IndexedSource
from erniekit.losses.loss import Loss
from erniekit.models.model import Model
from erniekit.runtime import Runtime


class HeldOutLoss:
    def __init__(self, whole: Stream, loss: Loss, runtime: Runtime, max_batches: int) -> None:
        """`max_batches` is over all sources, or -1 for no limit."""
        self._loss, self._runtime = loss, runtime
        loss.check(whole.dataset)
        recipe = whole.dataset.recipe
        self._streams = {
            source.name: Stream(
                Plan(Dataset([source], recipe), seed=0, split="eval"), whole.geometry
            )
            for source in whole.dataset.sources
            if len(source)
        }
        self._quotas = (
            _deal(self._streams, max_batches) if max_batches > 0 else dict.fromkeys(self._streams)
        )

    def add_references(self, initial: Model) -> None:
        with self._runtime.autocast():
            for name in self._quotas:
                self._loss.add_references(initial, self._batches(name))

    def samples(self) -> Iterator[tuple[IndexedSource, list[int]]]:
        """Each source, with the numbers of the samples that are scored."""
        for name, quota in self._quotas.items():
            stream = self._streams[name]
            [source], steps = stream.dataset.sources, itertools.islice(stream.steps(0), quota)
            yield source, np.unique(np.concatenate([s.entries["sample"] for s in steps])).tolist()

    def run(self, model: Model) -> dict[str, Any]:
        """The figures over all sources, and under `sources` for each."""
        model.eval()
        with self._runtime.autocast(), paddle.no_grad():
            results = {name: self._source(model, name) for name in self._quotas}
        sums, counts = zip(*results.values())
        by_source = {name: self._metrics(*result) for name, result in results.items()}
        return self._metrics(sum(sums), sum(counts, Counter())) | {"sources": by_source}

    def _batches(self, name: str) -> Iterator[Batch]:
        return itertools.islice(self._streams[name].batches(Position()), self._quotas[name])

    def _source(self, model: Model, name: str) -> tuple[Any, Counter[str]]:
        sums: Any = 0
        counts: Counter[str] = Counter()
        self._loss.survey(model, self._batches(name))
        prepare = partial(self._loss.prepare, model)
        for batch, prepared in self._streams[name].consume(self._batches(name), prepare):
            counts += batch.step.counts  # Without accumulation, each is a step of its own.
            inputs = model.upload(prepared)
            results = model.results(inputs)
            own = self._loss.sums(results[0], batch, inputs.targets).numpy()
            # A rejected answer is not what the model should say.
            is_wanted = batch.forest.sides[batch.forest.labels != IGNORE] == 0
            hits = results.numpy()[1, : len(is_wanted)][is_wanted].sum()
            sums += np.append(own, hits).astype(np.float64)
        return np.sum(distributed.exchange(sums.tolist()), axis=0), counts

    def _metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        metrics = self._loss.metrics(sums[:-1], counts)
        if counts["chosen_tokens"]:
            metrics["token_accuracy"] = sums[-1] / counts["chosen_tokens"]
        named = {f"eval_{name}": float(value) for name, value in metrics.items()}
        return named | {"trained_tokens": counts["tokens"]}


def _deal(streams: dict[str, Stream], batches: int) -> dict[str, Any]:
    """Deal batches out to the sources in turn, for as long as each has more."""
    steps = (zip(itertools.repeat(name), stream.steps(0)) for name, stream in streams.items())
    turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*steps)))
    return Counter(name for name, _ in itertools.islice(turns, min(batches, sys.maxsize)))
