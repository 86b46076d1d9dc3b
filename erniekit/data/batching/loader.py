"""Cut the plan into steps and into one rank's batches, and keep the position in it."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from erniekit.config import FinetuningArguments
from erniekit.data.batching.batch import Batch, read_batch
from erniekit.data.batching.plan import Entries, Landmark, Plan, count_entries
from erniekit.data.batching.state import (
    check_resumable,
    resume_obstacles,
    state_identity,
    state_version,
)
from erniekit.data.index.dataset import Dataset
from erniekit.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class BatchLayout:
    """How a step's packs are divided among ranks and batches."""

    batch_size: int
    #: Over all ranks. A plan with `samples_per_step` has its own number for each step instead.
    packs_per_step: int
    rank: int
    world_size: int

    @classmethod
    def of(cls, run: FinetuningArguments, rank: int, world_size: int) -> "BatchLayout":
        if not 0 <= rank < world_size:
            raise ConfigError(f"rank is {rank} and world_size {world_size}. Ranks count from 0.")
        batch_size = run.batch_size or 1
        at_once = batch_size * world_size
        accumulation = (
            run.gradient_accumulation_steps or (run.global_batch_size or 0) // at_once or 1
        )
        packs = at_once * accumulation
        if run.global_batch_size not in (None, packs):
            given = run.gradient_accumulation_steps
            raise ConfigError(
                f"global_batch_size: {run.global_batch_size} is not batch_size ({batch_size}) "
                f"x ranks ({world_size}) x gradient_accumulation_steps ({given or 'any'}). Make it "
                f"a multiple of {at_once}, and leave gradient_accumulation_steps out."
            )
        return cls(batch_size=batch_size, packs_per_step=packs, rank=rank, world_size=world_size)

    @property
    def packs_at_once(self) -> int:
        return self.batch_size * self.world_size

    @property
    def accumulation(self) -> int:
        return math.ceil(self.packs_per_step / self.packs_at_once)


# WAS-MODULE-DOC Cutting the plan into steps and into one rank's batches, and keeping the place in
# it.


_BATCHES_AHEAD = 4

Prepared = TypeVar("Prepared")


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


@dataclass(frozen=True, kw_only=True)
class PlannedBatch(Batch):
    """A batch with its place in the plan."""

    step: Step
    #: Where the loader stands once this batch is used.
    position: Position


class BatchLoader:
    """One rank's way through a plan. A reader is a face over this, and the trainer runs on it."""

    def __init__(self, plan: Plan, batch_layout: BatchLayout) -> None:
        self.plan = plan
        self.batch_layout = batch_layout
        self.position = Position()

    @property
    def dataset(self) -> Dataset:
        return self.plan.dataset

    def steps(self, epoch: int, start: int = 0) -> Iterator[Step]:
        if self.plan.samples_per_step:
            groups = self.plan.packs_by_window(epoch, start)
        else:
            packs, size = self.plan.packs(epoch, start), self.batch_layout.packs_per_step
            groups = iter(lambda: list(itertools.islice(packs, size)), [])
        for own, upcoming in itertools.pairwise(itertools.chain(groups, [[]])):
            yield Step(epoch, own, ends_epoch=not upcoming)

    def step_count(self, epoch: int) -> int:
        if self.plan.samples_per_step:
            return self.plan.window_count
        return math.ceil(self.plan.pack_count(epoch) / self.batch_layout.packs_per_step)

    def batch_count(self, epoch: int) -> int:
        if not self.plan.samples_per_step:
            return self.step_count(epoch) * self.batch_layout.accumulation
        packs = (self.plan.packs_in(epoch, step) for step in range(self.step_count(epoch)))
        return sum(math.ceil(count / self.batch_layout.packs_at_once) for count in packs)

    def batches(self, start: Position) -> Iterator[PlannedBatch]:
        """This rank's batches for the rest of an epoch. Where packs run out, it gets padding."""
        shape = self.batch_layout
        done = start.packs_into_step
        fixed_size = None if self.plan.samples_per_step else shape.packs_per_step
        if done % shape.packs_at_once or (fixed_size and done >= fixed_size):
            done = 0  # The unfinished step was cut for another geometry: begin a new one here.
        first = start.packs - done
        for step in self.steps(start.epoch, first):
            size = fixed_size or len(step.packs)
            for offset in range(done, size, shape.packs_at_once):
                own = step.packs[offset + shape.rank * shape.batch_size :][: shape.batch_size]
                used = min(offset + shape.packs_at_once, size)
                position = Position(start.epoch, first + used, used % size)
                batch = read_batch(self.dataset, own, shape.batch_size)
                yield PlannedBatch(**vars(batch), step=step, position=position)
            first, done = first + size, 0

    def consume(
        self, batches: Iterator[PlannedBatch], prepare: Callable[[PlannedBatch], Prepared]
    ) -> Generator[tuple[PlannedBatch, Prepared], None, None]:
        """Make and `prepare` batches ahead in a thread. The position moves as they go out."""
        pairs = ((batch, prepare(batch)) for batch in batches)
        with ThreadPoolExecutor(1) as thread:
            ahead = deque(thread.submit(next, pairs, None) for _ in range(_BATCHES_AHEAD))
            while (pair := ahead.popleft().result()) is not None:
                ahead.append(thread.submit(next, pairs, None))
                self.position = pair[0].position
                yield pair

    def places(self, step: Step) -> list[str]:
        """The `file:line` of each sample in a step."""
        return [self.dataset.place(sample) for sample in np.unique(step.entries["sample"])]

    def state(self, position: Position | None = None) -> dict[str, Any]:
        """The position as JSON values, which load on any number of ranks."""
        if position:  # A loader's workers may have come there, so this plan has no landmark yet.
            self.plan.pack_count(position.epoch, position.packs)
        position = position or self.position
        mark = self.plan.landmark(position.epoch, position.packs)
        return state_identity(self.plan) | position._asdict() | {"landmark": [*mark]}

    def changes_since(self, stored: Mapping[str, Any]) -> list[str]:
        """What keeps this stream from going on from a stored state."""
        return resume_obstacles(stored, self._plan_of(stored))

    def restore(self, state: Mapping[str, Any]) -> str | None:
        """Returns a warning if this release reads the same rows differently from the state's."""
        check_resumable(self.changes_since(state))
        self.plan = self._plan_of(state)
        self.position = Position(*(int(state[name]) for name in Position._fields))
        mark = Landmark(*state.get("landmark", ()))
        if state["fingerprint"] == state_identity(self.plan)["fingerprint"]:
            self.plan.add_landmark(self.position.epoch, mark)
            return None
        epoch, packs, _ = self.position
        if self.plan.samples_per_step:  # The steps that are done may now have other packs.
            steps = min(mark.window + (packs > mark.first), self.plan.window_count)
            packs = sum(self.plan.packs_in(epoch, step) for step in range(steps))
        self.position = Position(epoch, self.plan.pack_count(epoch, packs))
        return (
            "This release reads some of the rows differently from the one that began the run, "
            "which misread them. The run goes on with them as they are read now, so this epoch "
            "may repeat or skip a few."
        )

    def _plan_of(self, stored: Mapping[str, Any]) -> Plan:
        return self.plan.in_version(state_version(stored))
