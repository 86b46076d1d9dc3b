"""A run's need of memory beside what a device has, in words."""

from dataclasses import dataclass, replace

from erniekit.config import FinetuningArguments
from erniekit.data.batches.stream import Stream
from erniekit.memory.census import Census
from erniekit.memory.estimate import Estimator, Setup
from erniekit.memory.remedies import Remedy, remedies
from erniekit.memory.sizes import capacity, spelled
from erniekit.memory.workload import Workload
from erniekit.models.store.subject import Subject
from erniekit.ops.card import fused_kernels
from erniekit.runtime import Runtime, has_bfloat16

#: After running out in spite of the estimate, remedies have to save at least this share.
_CLEAR_SAVING = 0.25


@dataclass(frozen=True, kw_only=True)
class Card:
    """What matters of a device. The defaults are those of a recent card of unknown size."""

    capacity: int | None = None
    has_bf16: bool = True
    has_flashmask: bool = True

    @classmethod
    def here(cls, runtime: Runtime, head_dim: int, local_ranks: int) -> "Card":
        """The runtime's device is the current one."""
        has_bf16 = has_bfloat16(runtime.device)
        half = replace(runtime, compute_dtype="bfloat16" if has_bf16 else "float16")
        return cls(
            capacity=capacity(runtime.device, local_ranks),
            has_bf16=has_bf16,
            has_flashmask="attention" in fused_kernels(half, head_dim),
        )


class Budget:
    """The subject's model is empty, and has no adapters yet."""

    def __init__(
        self,
        subject: Subject,
        stream: Stream,
        run: FinetuningArguments,
        runtime: Runtime,
        card: Card,
    ) -> None:
        workload, geometry = Workload(stream, run.max_steps), stream.geometry
        self.capacity, self._has_bf16 = card.capacity, card.has_bf16
        census = Census(
            subject.model, subject.tuning, runtime.compute_dtype, is_narrow=subject.files.is_narrow
        )
        adapters = (subject.tuning.adapters or {}).values()
        self._estimator = Estimator(census, workload, card.has_flashmask)
        is_in_samples = bool(stream.plan.samples_per_step)
        self._setup = Setup(
            runtime=runtime,
            lora=max(adapters, key=lambda lora: lora.rank, default=None),
            keeps_rank=subject.start is not None,
            ranks=geometry.world_size,
            nodes=run.nnodes,
            batch_size=geometry.batch_size,
            packs_per_step=workload.packs_per_step if is_in_samples else geometry.packs_per_step,
            is_in_samples=is_in_samples,
            max_seq_len=workload.max_seq_len,
        )
        self.parts = self._estimator.parts(self._setup)
        self.peak = sum(self.parts.values())

    @property
    def fits(self) -> bool | None:
        return None if self.capacity is None else self.peak <= self.capacity

    def remedies(self, limit: int) -> list[Remedy]:
        return remedies(self._estimator, self._setup, limit, self._has_bf16)

    def advice(self, limit: int) -> str:
        if found := self.remedies(limit):
            return "\n".join([f"Each of these needs less than {spelled(limit)}:", *map(str, found)])
        return f"No settings bring it under {spelled(limit)}. Use a smaller model, or more memory."

    def warning(self) -> str | None:
        if self.capacity is None or self.fits:
            return None
        return f"Warning: {self._need()}. {self.advice(self.capacity)}"

    def after_running_out(self) -> str:
        if self.capacity and not self.fits:
            return f"By estimate, {self._need()}. {self.advice(self.capacity)}"
        limit = round(self.peak * (1 - _CLEAR_SAVING))
        return f"By estimate, {self._need()}, so other programs may hold some. {self.advice(limit)}"

    def _need(self) -> str:
        largest = max(self.parts, key=self.parts.__getitem__)
        return (
            f"this run needs about {spelled(self.peak)} on each device "
            f"({largest}: {spelled(self.parts[largest])})"
            + (f", and there are {spelled(self.capacity)}" if self.capacity else "")
        )
