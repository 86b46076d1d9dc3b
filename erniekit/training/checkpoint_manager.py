"""Save and load a run's checkpoints, and save its result. Tensors pass through rank 0."""

import dataclasses
import errno
import math
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from erniekit.checkpoint import provenance, saving
from erniekit.checkpoint.loading import assign, to_array
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.checkpoint.peft import save_adapter
from erniekit.checkpoint.provenance import lasting
from erniekit.checkpoint.run_dir import RunDir
from erniekit.data.index.builder import PromptDefaults
from erniekit.data.processor import Processor
from erniekit.distributed import ParallelDims
from erniekit.errors import ConfigError, ErnieKitError
from erniekit.losses.reference_logprobs import ReferenceLogprobs
from erniekit.models.safetensors_io import (
    Arrays,
    TensorSpec,
    read_array,
    stored_shapes,
    stream_arrays,
)
from erniekit.models.trainable import TrainableSpec
from erniekit.ops.fused import dtype_of
from erniekit.training.optimizer import POWERS
from erniekit.training.parallel.data_parallel import DataParallel
from erniekit.training.resume import RunIdentity
from erniekit.training.run_dir_writer import RunDirWriter
from erniekit.utils.text import some_of

# WAS-MODULE-DOC Weights and optimizer state by layer path, to and from rank 0, one tensor at a
# time.
#
# Only rank 0 touches the disk, since `output_dir` may be local to its node. The files hold whole
# tensors, so they serve any sharding and any number of ranks.


def gathered_tensors(sharding: DataParallel) -> Arrays:
    """All of a checkpoint's, for `write_tensors`."""
    yield from sharding.whole_weights()
    for kind in sharding.adamw.kinds:
        for path, shape in _shapes(sharding, kind).items():
            if kind == "master_weights" and dtype_of(sharding.parameters[path]) == "float32":
                yield path, sharding.whole_weight(path)  # It is its own master.
            else:
                yield path, sharding.whole_state(path, kind, shape)


def write_tensors(folder: Path, sharding: DataParallel, tensors: Arrays) -> None:
    for kind in ("weights", *sharding.adamw.kinds):
        forms = {
            path: TensorSpec(
                shape, dtype_of(sharding.parameters[path]) if kind == "weights" else "float32"
            )
            for path, shape in _shapes(sharding, kind).items()
        }
        stream_arrays({_file(folder, kind): forms}, islice(tensors, len(forms)))


def load_tensors(folder: Path, sharding: DataParallel) -> None:
    """Every rank calls this. Only rank 0 reads `folder`."""
    # Master weights are the same values before rounding. A run in float32 has none.
    masters = _file(folder, "master_weights")
    exact = masters if masters.exists() else _file(folder, "weights")
    files = {
        kind: exact if kind.endswith("weights") else _file(folder, kind)
        for kind in ("weights", *sharding.adamw.kinds)
    }
    for kind, file in files.items() if ParallelDims.from_env().rank == 0 else ():
        stored, shapes = stored_shapes(file), _shapes(sharding, kind)
        if misfits := [path for path in shapes if stored.get(path) != shapes[path]]:
            raise ConfigError(f"{file} does not fit this model: {some_of(misfits, 3)}.")
    ParallelDims.from_env().all_gather(
        None
    )  # The others hear of a misfit here, and not in a collective.
    for kind, file in files.items():
        for path, shape in _shapes(sharding, kind).items():
            values = _from_first_rank(file, path, shape)
            is_weight = kind == "weights"
            own = sharding.weight(path) if is_weight else sharding.optimizer_state(path).get(kind)
            if own is not None:
                assign(own, values if kind in POWERS else sharding.own_part(path, values))


def _from_first_rank(file: Path, name: str, shape: list[int]) -> NDArray[Any]:
    if ParallelDims.from_env().world_size == 1:
        return read_array(file, name)
    values = (
        paddle.to_tensor(read_array(file, name).astype(np.float32, copy=False))
        if ParallelDims.from_env().rank == 0
        else paddle.zeros(shape, "float32")
    )
    paddle.distributed.broadcast(values, 0)
    return to_array(values)


def _shapes(sharding: DataParallel, kind: str) -> dict[str, list[int]]:
    return {path: [1] if kind in POWERS else [*p.shape] for path, p in sharding.parameters.items()}


def _file(folder: Path, kind: str) -> Path:
    return folder / f"{kind}.safetensors"


# WAS-MODULE-DOC Saving a run's checkpoints and result, and saying truly how to go on when that
# fails.


@dataclasses.dataclass(kw_only=True)
class CheckpointManager:
    """Every rank calls its methods. Only rank 0 has a writer."""

    sharding: DataParallel
    base: ModelFiles
    tuning: TrainableSpec
    processor: Processor
    usual: PromptDefaults
    references: ReferenceLogprobs
    origin: RunIdentity
    folder: RunDir
    writer: RunDirWriter | None
    checkpoints_kept: int
    #: The step of the newest whole checkpoint, or 0.
    saved_step: int
    #: What that was, once `save_last_step` has added a checkpoint.
    _step_before_the_last: int | None = None

    @property
    def checkpoint(self) -> Path:
        return self.folder.checkpoints.folder(self.saved_step)

    @property
    def result(self) -> Path:
        return self.folder.adapter if self.tuning.adapters else self.folder.model

    def save_checkpoint(self, state: Mapping[str, Any], best: int | None) -> None:
        """The checkpoint of the step `best` is not deleted."""
        whole, keep = self._whole(state), self.checkpoints_kept
        if cause := self._save_state(lambda writer: writer.checkpoint(whole, keep, best)):
            raise self.cannot_save(self.folder.checkpoints.folder(state["step"]), cause)
        self.saved_step = state["step"]

    def save_last_step(self, state: Mapping[str, Any]) -> str | None:
        """Returns why that failed, if it did."""
        cause = self._save_state(lambda writer: writer.last_checkpoint(self._whole(state)))
        if not cause:
            self._step_before_the_last, self.saved_step = self.saved_step, state["step"]
        return cause

    def has_whole(self, step: int) -> bool:
        return ParallelDims.from_env().from_first_rank(
            lambda: self.folder.checkpoints.is_whole(step)
        )

    def load(self, step: int) -> None:
        load_tensors(self.folder.checkpoints.folder(step), self.sharding)

    def save_result(self) -> str | None:
        """Returns why that failed, if it did."""
        cause = self._save(self.sharding.whole_weights(), self._write_result)
        if self._step_before_the_last is None:
            return cause
        if cause and os.strerror(errno.ENOSPC) in cause:  # The result is worth more.
            if self.writer:
                self.writer.remove_checkpoint(self.saved_step)
            self.saved_step, self._step_before_the_last = self._step_before_the_last, None
            return self.save_result()
        if self.writer and not cause:
            self.writer.set_checkpoint_aside(self.saved_step)
        return cause

    def cannot_save(self, target: Path, cause: str | None) -> ErnieKitError:
        remedy = "Free some disk space"
        if cause in [os.strerror(code) for code in (errno.EACCES, errno.EPERM, errno.EROFS)]:
            remedy = f"Make {self.folder.path} writable"
        return ErnieKitError(
            f"Cannot save {target}: {cause}. {remedy}, and run the same command again. "
            + (
                f"It resumes from {self.checkpoint}."
                if self.saved_step
                else "There is no checkpoint, so it starts at step 1."
            )
        )

    def check_finite(self, step: int) -> None:
        """A gradient can overflow while the loss does not."""
        parts = {path: self.sharding.weight(path).detach() for path in self.sharding.parameters}
        sums = ((path, part.astype("float32").sum().item()) for path, part in parts.items())
        own = next((path for path, total in sums if not math.isfinite(total)), None)
        if path := next(filter(None, ParallelDims.from_env().all_gather(own)), None):
            raise ErnieKitError(
                f"{path} is no longer finite after step {step}, so nothing is saved. The "
                f"weights have diverged: {self.remedy_for_divergence(step)}"
            )

    def remedy_for_divergence(self, step: int) -> str:
        """For the weights as they are after `step`. Diverged ones can be finite, and get saved."""
        if not self.saved_step:
            return "lower learning_rate, and run again from step 1."
        if self.saved_step == step:
            return (
                f"lower learning_rate, and remove {self.checkpoint}, which holds these same "
                "weights. The run then goes on from an earlier checkpoint, or from step 1."
            )
        return (
            f"lower learning_rate, and run again to resume from {self.checkpoint}. If that fails "
            "too, the checkpoint had diverged already: remove it."
        )

    def _save(self, arrays: Arrays, write: Callable[[RunDirWriter, Arrays], None]) -> str | None:
        """Returns why that failed, if it did."""
        remaining, cause = iter(arrays), None
        if self.writer:
            try:
                write(self.writer, remaining)
            except OSError as error:
                cause = str(error.strerror or error)
        # Every rank must gather every array, also one that writes none, or whose disk is full.
        for _ in remaining if self.sharding.groups.shards else ():
            pass
        return ParallelDims.from_env().from_first_rank(
            lambda: cause
        )  # This wait has no time limit.

    def _whole(self, state: Mapping[str, Any]) -> dict[str, Any]:
        own = {"base": lasting(self.base.name), "usual": self.usual, "tuning": self.tuning.state()}
        own["compute_dtype"] = self.sharding.runtime.compute_dtype
        return {**state, **dataclasses.asdict(self.origin), **own}

    def _save_state(
        self, opened: Callable[[RunDirWriter], AbstractContextManager[Path]]
    ) -> str | None:
        def write(writer: RunDirWriter, tensors: Arrays) -> None:
            with opened(writer) as folder:
                write_tensors(folder, self.sharding, tensors)
                self.references.save(folder)
                own = (self.origin.settings[key] for key in ("new_special_tokens", "chat_template"))
                if any(own) or self.origin.start:  # The base's would not do.
                    self._write_tokenizer(folder)

        return self._save(gathered_tensors(self.sharding), write)

    def _write_result(self, writer: RunDirWriter, weights: Arrays) -> None:
        model, dtype = self.sharding.model, self.sharding.runtime.weight_dtype
        with writer.result(self.result) as folder:
            if self.tuning.adapters:
                save_adapter(folder, model, weights, self.tuning, self.base)
            else:
                saving.save_model(
                    folder, model, weights, self.base, dtype, self.sharding.parameters
                )
            self._write_tokenizer(folder)
            prompting = provenance.prompting(self.origin.settings, {"usual": self.usual})
            provenance.write_note(
                folder, self.origin.model, prompting, self.base.name, self.origin.start
            )

    def _write_tokenizer(self, folder: Path) -> None:
        saving.save_tokenizer(folder, self.processor.tokenizer, self.processor.template, self.base)
        saving.save_side_files(folder, self.base, self.processor.template)
