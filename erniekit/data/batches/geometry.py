"""How a step's packs are divided among ranks and batches."""

import math
from dataclasses import dataclass

from erniekit.config import FinetuningArguments
from erniekit.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Geometry:
    batch_size: int
    #: Over all ranks. A plan with `samples_per_step` has its own number for each step instead.
    packs_per_step: int
    rank: int
    world_size: int

    @classmethod
    def of(cls, run: FinetuningArguments, rank: int, world_size: int) -> "Geometry":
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
