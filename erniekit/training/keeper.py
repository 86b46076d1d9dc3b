"""Saving a run's checkpoints and result, and saying truly how to go on when that fails."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from erniekit import distributed
from erniekit.data.samples.sampling import SampleMaker
from erniekit.errors import ErnieKitError
from erniekit.losses.references import References
from erniekit.models.lora import LoRA
from erniekit.models.model import Model
from erniekit.models.store import adapters, provenance, saving
from erniekit.models.store.files import ModelFiles
from erniekit.runs import tensor_state
from erniekit.runs.folder import RunFolder
from erniekit.runs.resuming import Origin
from erniekit.runs.writing import Writer


@dataclasses.dataclass(kw_only=True)
class Keeper:
    """Every rank calls its methods. Only rank 0 has a writer."""

    model: Model
    base: ModelFiles
    lora: LoRA | None
    dtype: str
    maker: SampleMaker
    references: References
    origin: Origin
    folder: RunFolder
    writer: Writer | None
    checkpoints_kept: int
    #: The step of the newest whole checkpoint, or 0.
    saved_step: int

    @property
    def checkpoint(self) -> Path:
        return self.folder.checkpoints.folder(self.saved_step)

    @property
    def result(self) -> Path:
        return self.folder.adapter if self.lora else self.folder.model

    def save_checkpoint(self, state: Mapping[str, Any], tensors: tensor_state.State) -> None:
        state = {**state, **dataclasses.asdict(self.origin)}
        commit = self.writer and self.writer.checkpoint(state, self.checkpoints_kept)
        try:
            with commit or contextlib.nullcontext() as folder:
                tensor_state.save_tensors(folder, tensors)
                if folder:
                    self.references.save(folder)
        except OSError as error:
            target = self.folder.checkpoints.folder(state["step"])
            raise self.cannot_save(target, error.strerror) from None
        distributed.exchange(None)  # Wait for rank 0 here, where there is no time limit.
        self.saved_step = state["step"]

    def save_result(self) -> str | None:
        """Returns why that failed, if it did."""
        return distributed.from_first_rank(self._write_result)

    def cannot_save(self, target: Path, cause: str | None) -> ErnieKitError:
        return ErnieKitError(
            f"Cannot save {target}: {cause}. Free some disk space, and run the same command again. "
            + (
                f"It resumes from {self.checkpoint}."
                if self.saved_step
                else "There is no checkpoint, so it starts at step 1."
            )
        )

    def check_finite(self, step: int) -> None:
        """A gradient can overflow while the loss does not."""
        for path, parameter in self.model.trained_parameters().items():
            if not math.isfinite(float(parameter.detach().astype("float32").sum())):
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

    def _write_result(self) -> str | None:
        assert self.writer is not None
        try:
            with self.writer.result(self.result) as folder:
                if self.lora:
                    adapters.save_adapter(folder, self.model, self.lora, self.base.name)
                else:
                    saving.save_model(folder, self.model, self.base.settings, self.dtype)
                saving.save_tokenizer(folder, self.maker.tokenizer, self.maker.template)
                prompting = provenance.prompting(self.origin.settings)
                provenance.write_note(folder, self.origin.model, prompting)
        except OSError as error:
            return str(error.strerror or error)
        return None
