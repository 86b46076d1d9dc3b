"""How many steps a run has. Counting means packing, so a long run's far end is estimated.

The estimate depends on the position alone, and gives way to the count as the end comes near. So a
run ends with its data, and a resumed one has the same rates.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

from erniekit.config import FinetuningArguments
from erniekit.data.batching.loader import BatchLoader, PlannedBatch, Position
from erniekit.utils.text import counted

#: This many pieces are packed in about a second.
COUNTED_PIECES = 1 << 17
_PIECES_FOR_A_WINDOW = 100  # What it costs when it is empty.
_MOST_PROBES = 32


class StepCounter:
    """Of a run that has taken `done` steps to come to the stream's position."""

    def __init__(self, stream: BatchLoader, max_steps: int, epochs: float, done: int = 0) -> None:
        self._stream, self._plan, self._epochs = stream, stream.plan, epochs
        self._is_fixed = self.is_exact = max_steps > 0 or bool(self._plan.samples_per_step)
        self.total, self._done = max_steps, done
        if max_steps < 0 and self._plan.samples_per_step:
            self.total = done + self._windows_left()
        self.advance(done)

    @classmethod
    def of(cls, stream: BatchLoader, run: FinetuningArguments, done: int = 0) -> "StepCounter":
        assert run.num_train_epochs is not None, "The defaults are chosen first."
        return cls(stream, run.max_steps, run.num_train_epochs, done)

    def __str__(self) -> str:
        return "about " * (not self.is_exact) + counted(self.total, "step")

    def advance(self, done: int) -> None:
        """Call this when the stream has moved on."""
        self._done = done
        if not self.is_exact:
            self.is_exact = self._can_count(self._stream.position)
            self.total = done + self._steps_from(self._stream.position)

    def as_planned(self) -> int:
        """The same wherever the run stands, for a warm-up that is a share of it."""
        is_counted = self._is_fixed or self._can_count(Position())
        return self.total if is_counted else self._steps_from(Position())

    def repeats(self) -> bool:
        """Whether the run goes on into another epoch."""
        epoch = self._stream.position.epoch
        if not self._is_fixed:
            return self._epochs > epoch + 1
        return self.total - self._done > StepCounter(self._stream, -1, epoch + 1).total

    def batches(self) -> Iterator[PlannedBatch]:
        """This rank's, from here to the run's end. The position does not move."""
        start, done = self._stream.position, self._done
        for epoch in itertools.count(start.epoch):
            position = start if epoch == start.epoch else Position(epoch)
            if not self._is_fixed and epoch >= self._epochs:
                return
            for batch in self._stream.batches(position):
                if not position.packs_into_step:
                    is_over = (
                        done >= self.total
                        if self._is_fixed
                        else position.packs >= self._most(epoch)
                    )
                    if is_over:
                        return
                    done += 1
                position = batch.position
                yield batch

    def _windows_left(self) -> int:
        """Under `samples_per_step`, each is a step, so they are counted without packing."""
        plan, (epoch, packs, _) = self._plan, self._stream.position
        whole, share = divmod(self._epochs, 1)
        of_the_last = math.ceil(round(share * sum(plan.quotas) / plan.window_size, 6))
        total = max(1, int(whole) * plan.window_count + of_the_last)
        return max(0, total - epoch * plan.window_count - plan.landmark(epoch, packs).window)

    def _most(self, epoch: int) -> float:
        """How many of an epoch's packs belong to the run."""
        return math.inf if epoch + 1 <= self._epochs else self._packs_of_the_last

    @cached_property
    def _packs_of_the_last(self) -> int:
        """Where that is a fraction of an epoch. However short, a run has a step."""
        epoch, share = divmod(self._epochs, 1)
        packs = self._plan.pack_count(int(epoch)) if self._is_small else self._estimates[0]
        return max(math.ceil(round(packs * share, 6)), epoch == 0)

    def _can_count(self, position: Position) -> bool:
        last = math.ceil(self._epochs) if self._is_small else self._epochs
        windows = (last - position.epoch) * self._plan.window_count
        windows -= self._plan.landmark(position.epoch, position.packs).window
        return windows <= self._countable_windows

    def _steps_from(self, position: Position) -> int:
        epochs = range(position.epoch, math.ceil(self._epochs))
        if self._can_count(position):
            starts = (position.packs if epoch == position.epoch else 0 for epoch in epochs)
            ends = (self._plan.pack_count(epoch, self._most(epoch)) for epoch in epochs)
            return sum(self._steps(end - start) for start, end in zip(starts, ends))
        packs, steps = self._estimates
        window, first = self._plan.landmark(position.epoch, position.packs)
        ahead = max(0, 1 - window * self._plan.window_size / sum(self._plan.quotas))
        end = max(first + packs * ahead, position.packs + 1) if ahead else first
        now = self._steps(min(end, self._most(position.epoch)) - position.packs)
        if len(epochs) == 1:
            return now
        last = self._most(epochs[-1])
        return now + round(
            steps * (len(epochs) - 2) + (steps if last == math.inf else self._steps(last))
        )

    @cached_property
    def _estimates(self) -> tuple[float, float]:
        """The packs and the steps of an epoch."""
        plan = self._plan
        traits = max(1, min(_MOST_PROBES, int(COUNTED_PIECES / 2 / self._window_cost)))
        if plan.window_count <= traits:
            counts = list(map(plan.pack_count, range(traits // plan.window_count)))
            return sum(counts) / len(counts), sum(map(self._steps, counts)) / len(counts)
        whole = plan.window_count - 1  # The last one is shorter.
        counts = [plan.packs_in(0, number * whole // traits) for number in range(traits)]
        packs = sum(counts) / traits * sum(plan.quotas) / plan.window_size
        return packs, self._steps(packs)

    @property
    def _is_small(self) -> bool:
        """Whether a whole epoch can be counted."""
        return self._plan.window_count <= self._countable_windows

    @property
    def _countable_windows(self) -> float:
        """A run that began in version 1 of the plan keeps the rates of its exact count."""
        return math.inf if self._plan.version == 1 else max(1, COUNTED_PIECES / self._window_cost)

    @cached_property
    def _window_cost(self) -> float:
        pieces = sum(
            quota * len(source.index.pieces) / len(source.index.samples)
            for quota, source in zip(self._plan.quotas, self._plan.dataset.sources)
            if quota
        )
        return _PIECES_FOR_A_WINDOW + pieces / self._plan.window_count

    def _steps(self, packs: float) -> int:
        return math.ceil(max(0, packs) / self._stream.batch_layout.packs_per_step)
