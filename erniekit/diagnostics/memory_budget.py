"""Compare a run's memory estimate with a device's capacity, and suggest settings that fit."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from erniekit.checkpoint.trainable_model import TrainableModel
from erniekit.config import FinetuningArguments
from erniekit.config.runtime import Runtime, has_bfloat16
from erniekit.config.validators import QUANTISED
from erniekit.data.batching.loader import BatchLoader
from erniekit.device_memory import device_capacity, format_bytes
from erniekit.diagnostics.memory_estimate import Estimator, ParamCounts, Setup, Workload
from erniekit.errors import ConfigError
from erniekit.models.lora import LoRA
from erniekit.ops.fused import fused_kernels

_MOST_REMEDIES = 5
_SHORTEST_PACK, _SMALL_RANK, _MOST_CARDS = 256, 8, 8


class Suggestion(NamedTuple):
    """The mildest changes of settings that bring a run's peak under a limit."""

    #: As `key=value`.
    settings: list[str]
    peak_bytes: int

    def __str__(self) -> str:
        return f"{format_bytes(self.peak_bytes):>10}  {' '.join(self.settings)}"


class _Change(NamedTuple):
    #: Speed is the cheapest thing to give up, then precision, more cards, and what is learned.
    cost: float
    settings: str
    of_setup: dict[str, Any] = {}
    of_runtime: dict[str, Any] = {}


def suggest_settings(
    estimator: Estimator, setup: Setup, limit: int, has_bf16: bool
) -> list[Suggestion]:
    """None of them makes all the changes of another."""
    ladders = [[_Change(0, ""), *ladder] for ladder in _ladders(setup, has_bf16)]
    choices = itertools.product(*(enumerate(ladder) for ladder in ladders))
    found: dict[tuple[int, ...], Suggestion] = {}
    for choice in sorted(choices, key=lambda choice: sum(change.cost for _, change in choice)):
        rungs, changes = zip(*choice)
        if not any(all(map(int.__ge__, rungs, earlier)) for earlier in found):
            changed, settings = _changed(setup, changes)
            if _can_run(changed) and (peak := estimator.peak(changed)) <= limit:
                found[rungs] = Suggestion(settings, peak)
        if len(found) == _MOST_REMEDIES:
            break
    return list(found.values())


def _changed(setup: Setup, changes: tuple[_Change, ...]) -> tuple[Setup, list[str]]:
    of_runtime = {key: value for change in changes for key, value in change.of_runtime.items()}
    of_setup = {key: value for change in changes for key, value in change.of_setup.items()}
    runtime = dataclasses.replace(setup.runtime, **of_runtime)
    changed = dataclasses.replace(setup, runtime=runtime, **of_setup)
    settings = " ".join(change.settings for change in changes).split()
    if setup.is_in_samples:
        packs = math.ceil(setup.packs_per_step * setup.max_seq_len / changed.max_seq_len)
        changed = dataclasses.replace(changed, packs_per_step=packs)
    elif (at_once := changed.batch_size * changed.ranks) != setup.batch_size * setup.ranks:
        # A step keeps its size, if that can be divided.
        accumulation = math.ceil(setup.packs_per_step / at_once)
        settings.append(f"gradient_accumulation_steps={accumulation}")
        if (packs := accumulation * at_once) != setup.packs_per_step:
            settings.append(f"global_batch_size={packs}")
            changed = dataclasses.replace(changed, packs_per_step=packs)
    return changed, settings


def _ladders(setup: Setup, has_bf16: bool) -> Iterator[list[_Change]]:
    """Each has changes of one kind, from the mildest."""
    runtime = setup.runtime
    if not runtime.recompute:
        yield [_Change(1, "recompute=true", of_runtime={"recompute": True})]
    if setup.batch_size > 1:
        yield [_Change(0.5, "batch_size=1", {"batch_size": 1})]
    if setup.lora is None or (setup.lora.rank > _SMALL_RANK and not setup.keeps_rank):
        small = dataclasses.replace(setup.lora or LoRA(rank=1, alpha=1), rank=_SMALL_RANK)
        settings = "fine_tuning=LoRA " * (setup.lora is None) + f"lora_rank={_SMALL_RANK}"
        yield [_Change(8, settings, {"lora": small})]
    lengths = (setup.max_seq_len >> halvings for halvings in range(1, 13))
    yield [
        _Change(9 + 2 * n, f"max_seq_len={length}", {"max_seq_len": length})
        for n, length in enumerate(lengths)
        if length >= _SHORTEST_PACK
    ]
    yield list(_fewer_bits(runtime, has_bf16))
    if runtime.device == "cpu":
        return
    if not runtime.offload:
        yield [_Change(4, "offload_optim=true", of_runtime={"offload": True})]
    yield list(_more_sharding(setup))


def _fewer_bits(runtime: Runtime, has_bf16: bool) -> Iterator[_Change]:
    is_card, held = runtime.device != "cpu", runtime.quantisation
    if is_card and runtime.weight_dtype == "float32" and not held:
        name, dtype = ("bf16", "bfloat16") if has_bf16 else ("fp16", "float16")
        settings = f"compute_type={name}" + " fp16_opt_level=O2" * (runtime.amp_level != "O2")
        yield _Change(2, settings, of_runtime={"compute_dtype": dtype, "amp_level": "O2"})
    dtype = "bfloat16" if has_bf16 else "float32"
    for number, kind in enumerate(QUANTISED):
        if not held or number > QUANTISED.index(held):
            changes = {"quantisation": kind, "compute_dtype": dtype}
            yield _Change(5 + 2 * number, f"compute_type={kind}", of_runtime=changes)


def _can_run(setup: Setup) -> bool:
    try:
        setup.runtime.check_trainable(setup.ranks, is_lora=bool(setup.lora))
    except ConfigError:
        return False
    return True


def _more_sharding(setup: Setup) -> Iterator[_Change]:
    runtime, ranks = setup.runtime, setup.ranks
    is_grouped = runtime.sharding_degree != -1

    def sharded(cost: float, stage: int, settings: str = "", **of_setup: int) -> _Change:
        settings += f" sharding=stage{stage}" + " sharding_parallel_degree=-1" * is_grouped
        return _Change(
            cost, settings, of_setup, {"sharding": f"stage{stage}", "sharding_degree": -1}
        )

    for stage in range(max(1, runtime.stage(ranks) + (not is_grouped)), 4) if ranks > 1 else ():
        yield sharded(0.4 * stage, stage)
    for cards in (2, 4, _MOST_CARDS):
        if cards > ranks and setup.nodes == 1:
            yield sharded(4 + cards / 2, 3, f"nproc_per_node={cards}", ranks=cards)


# WAS-MODULE-DOC A run's need of memory beside what a device has, in words.


#: After running out in spite of the estimate, remedies have to save at least this share.
_CLEAR_SAVING = 0.25


@dataclass(frozen=True, kw_only=True)
class DeviceSpec:
    """What matters of a device. The defaults are those of a recent card of unknown size."""

    capacity: int | None = None
    has_bf16: bool = True
    has_flashmask: bool = True

    @classmethod
    def here(cls, runtime: Runtime, head_dim: int, local_ranks: int) -> "DeviceSpec":
        """The runtime's device is the current one."""
        has_bf16 = has_bfloat16(runtime.device)
        half = replace(runtime, compute_dtype="bfloat16" if has_bf16 else "float16")
        return cls(
            capacity=device_capacity(runtime.device, local_ranks),
            has_bf16=has_bf16,
            has_flashmask="attention" in fused_kernels(half, head_dim),
        )


class MemoryBudget:
    """The subject's model is empty, and has no adapters yet."""

    def __init__(
        self,
        subject: TrainableModel,
        stream: BatchLoader,
        run: FinetuningArguments,
        runtime: Runtime,
        card: DeviceSpec,
    ) -> None:
        workload, batch_layout = Workload(stream, run.max_steps), stream.batch_layout
        self.capacity, self._has_bf16 = card.capacity, card.has_bf16
        census = ParamCounts(
            subject.model, subject.tuning, runtime.compute_dtype, is_narrow=subject.files.is_narrow
        )
        adapters = (subject.tuning.adapters or {}).values()
        self._estimator = Estimator(census, workload, card.has_flashmask)
        is_in_samples = bool(stream.plan.samples_per_step)
        self._setup = Setup(
            runtime=runtime,
            lora=max(adapters, key=lambda lora: lora.rank, default=None),
            keeps_rank=subject.start is not None,
            ranks=batch_layout.world_size,
            nodes=run.nnodes,
            batch_size=batch_layout.batch_size,
            packs_per_step=workload.packs_per_step
            if is_in_samples
            else batch_layout.packs_per_step,
            is_in_samples=is_in_samples,
            max_seq_len=workload.max_seq_len,
        )
        self.parts = self._estimator.parts(self._setup)
        self.peak = sum(self.parts.values())

    @property
    def fits(self) -> bool | None:
        return None if self.capacity is None else self.peak <= self.capacity

    def remedies(self, limit: int) -> list[Suggestion]:
        return suggest_settings(self._estimator, self._setup, limit, self._has_bf16)

    def advice(self, limit: int) -> str:
        if found := self.remedies(limit):
            return "\n".join(
                [f"Each of these needs less than {format_bytes(limit)}:", *map(str, found)]
            )
        return (
            f"No settings bring it under {format_bytes(limit)}. "
            "Use a smaller model, or more memory."
        )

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
            f"this run needs about {format_bytes(self.peak)} on each device "
            f"({largest}: {format_bytes(self.parts[largest])})"
            + (f", and there are {format_bytes(self.capacity)}" if self.capacity else "")
        )
