"""Cutting the plan into steps and into one rank's batches, and keeping the place in it."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from erniekit.config import FinetuningArguments
from erniekit.data.batches.forest import Forest, lay_out
from erniekit.data.batches.plan import Entries, Plan, count_entries
from erniekit.errors import ConfigError, DataError
from erniekit.files import json_digest

STATE_VERSION = 1
_BATCHES_AHEAD = 4


@dataclass(frozen=True, kw_only=True)
class Geometry:
    batch_size: int
    accumulation: int
    rank: int
    world_size: int

    @classmethod
    def of(cls, run: FinetuningArguments, rank: int, world_size: int) -> "Geometry":
        if not 0 <= rank < world_size:
            raise ConfigError(f"rank is {rank} and world_size {world_size}. Ranks count from 0.")
        at_once = run.batch_size * world_size
        accumulation = (
            run.gradient_accumulation_steps or (run.global_batch_size or 0) // at_once or 1
        )
        if run.global_batch_size not in (None, at_once * accumulation):
            given = run.gradient_accumulation_steps
            raise ConfigError(
                f"global_batch_size: {run.global_batch_size} is not batch_size ({run.batch_size}) "
                f"x ranks ({world_size}) x gradient_accumulation_steps ({given or 'any'}). Make it "
                f"a multiple of {at_once}, and leave gradient_accumulation_steps out."
            )
        return cls(
            batch_size=run.batch_size, accumulation=accumulation, rank=rank, world_size=world_size
        )

    @property
    def packs_at_once(self) -> int:
        return self.batch_size * self.world_size

    @property
    def packs_per_step(self) -> int:
        return self.packs_at_once * self.accumulation


class Position(NamedTuple):
    """Counts packs over all ranks, so it means the same on any number of them."""

    epoch: int = 0
    packs: int = 0
    #: How many of those packs belong to a step that is not finished.
    packs_into_step: int = 0


@dataclass(frozen=True)
class Step:
    """The packs of one optimizer update, over all ranks."""

    epoch: int
    packs: list[Entries]
    ends_epoch: bool

    @cached_property
    def entries(self) -> Entries:
        return np.concatenate(self.packs)

    @cached_property
    def counts(self) -> Counter[str]:
        return count_entries(self.entries)


class Batch(NamedTuple):
    forest: Forest
    step: Step
    #: Where the feed stands once this batch is used.
    position: Position


class Feed:
    def __init__(self, plan: Plan, geometry: Geometry) -> None:
        self.plan = plan
        self.geometry = geometry
        self.position = Position()

    def steps(self, epoch: int, start: int = 0) -> Iterator[Step]:
        packs = self.plan.packs(epoch, start)
        upcoming = next(packs, None)
        while upcoming is not None:
            own = [upcoming, *itertools.islice(packs, self.geometry.packs_per_step - 1)]
            upcoming = next(packs, None)
            yield Step(epoch, own, ends_epoch=upcoming is None)

    def step_count(self, epoch: int, start: int = 0) -> int:
        return math.ceil(max(0, self.plan.pack_count(epoch) - start) / self.geometry.packs_per_step)

    def steps_until(self, epochs: float) -> int:
        """Steps from the current position until `epochs` epochs are done."""
        steps = 0
        for epoch in range(self.position.epoch, math.ceil(epochs)):
            wanted = math.ceil(round(self.plan.pack_count(epoch) * min(1, epochs - epoch), 6))
            done = self.position.packs if epoch == self.position.epoch else 0
            steps += math.ceil(max(0, wanted - done) / self.geometry.packs_per_step)
        return steps

    def total_steps(self, run: FinetuningArguments, done: int = 0) -> int:
        """The length of a run that has taken `done` steps to come to the current position."""
        return run.max_steps if run.max_steps > 0 else done + self.steps_until(run.num_train_epochs)

    def batches(self, start: Position) -> Iterator[Batch]:
        """This rank's batches for the rest of an epoch. The last step is filled with padding."""
        shape = self.geometry
        done = start.packs_into_step
        if done % shape.packs_at_once or done >= shape.packs_per_step:
            done = 0  # The unfinished step was cut for another geometry: begin a new one here.
        first = start.packs - done
        for step in self.steps(start.epoch, first):
            for offset in range(done, shape.packs_per_step, shape.packs_at_once):
                own = step.packs[offset + shape.rank * shape.batch_size :][: shape.batch_size]
                used = offset + shape.packs_at_once
                position = Position(start.epoch, first + used, used % shape.packs_per_step)
                yield Batch(lay_out(self.plan.dataset, own, shape.batch_size), step, position)
            first, done = first + shape.packs_per_step, 0

    def endless_batches(self) -> Iterator[Batch]:
        """Batches from the current position on, over all epochs. The position does not move."""
        later = map(Position, itertools.count(self.position.epoch + 1))
        starts = itertools.chain([self.position], later)
        return itertools.chain.from_iterable(map(self.batches, starts))

    def consume(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Prepare batches ahead in a thread. The position moves only as they are handed out."""
        with ThreadPoolExecutor(1) as thread:
            ahead = deque(thread.submit(next, batches, None) for _ in range(_BATCHES_AHEAD))
            while (batch := ahead.popleft().result()) is not None:
                ahead.append(thread.submit(next, batches, None))
                self.position = batch.position
                yield batch

    def places(self, step: Step) -> list[str]:
        """The `file:line` of each sample in a step."""
        return [self.plan.dataset.place(sample) for sample in np.unique(step.entries["sample"])]

    def state(self) -> dict[str, Any]:
        dataset = self.plan.dataset
        sources = dataset.identity()
        ingredients = dataset.recipe.ingredients()
        return {
            "format_version": STATE_VERSION,
            "fingerprint": json_digest([[s["content"] for s in sources], self.plan.identity()]),
            **self.position._asdict(),
            # The rest only serves to say what changed.
            "sources": sources,
            "order": self.plan.identity(),
            "ingredients": {name: json_digest(value)[:8] for name, value in ingredients.items()},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        if state.get("format_version") != STATE_VERSION:
            raise ConfigError(
                f"The reader state has format version {state.get('format_version')}, and this "
                f"release reads version {STATE_VERSION}. Use the release that wrote it, or a later."
            )
        current = self.state()
        if state["fingerprint"] != current["fingerprint"]:
            raise DataError(
                f"Cannot resume, because this changed: {', '.join(changes(state, current))}. "
                "Resuming would repeat some rows and skip others. Put it back as it was, or start "
                "anew with another output_dir or with overwrite_output_dir=true."
            )
        self.position = Position(*(int(state[name]) for name in Position._fields))


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """What differs between two states, with causes in place of their effects."""
    settings = [
        name
        for part in ("ingredients", "order")
        for name, value in new[part].items()
        if old[part].get(name) != value
    ]
    if len(old["sources"]) != len(new["sources"]):
        return ["the list of data files"]
    data = [
        f"the data in {now['name']}"
        + (f" ({then['rows']:,} rows, now {now['rows']:,})" if then["rows"] != now["rows"] else "")
        for then, now in zip(old["sources"], new["sources"])
        if then["content"] != now["content"]
    ]
    causes = [name for name in dict.fromkeys(settings) if name != "the mix"]
    return (causes if old["ingredients"] != new["ingredients"] else causes + data) or settings
