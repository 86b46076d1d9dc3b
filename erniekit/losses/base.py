"""What a loss is: sums over a batch, divided by counts that the plan knows for the whole step.

So no split into batches, packs or ranks can change a loss or its gradient.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from erniekit import registry
from erniekit.config import FinetuningArguments
from erniekit.config.validators import Mark, SettingError, WrongSettings, marked
from erniekit.data.batching.batch import Batch
from erniekit.data.batching.forest import flatten
from erniekit.data.batching.loader import PlannedBatch
from erniekit.data.index.dataset import Dataset
from erniekit.distributed import ParallelDims
from erniekit.losses.reference_logprobs import ReferenceLogprobs
from erniekit.models.inputs import HostInput
from erniekit.models.model import Model


class Loss:
    #: Whether it compares answers with their scores under the initial weights.
    needs_reference = False
    #: Whether a row's loss depends on the other rows of its step: see `survey`.
    needs_survey = False
    #: Those of its `metrics` of which higher is better, and which can choose the best step.
    figures: tuple[str, ...] = ()
    #: The settings of losses that it reads. A new run refuses the others.
    reads: tuple[str, ...] = ()

    def __init__(self, settings: FinetuningArguments, dims: ParallelDims) -> None:
        self.settings, self.dims = settings, dims
        self.references = ReferenceLogprobs(dims)

    def check_settings(self) -> None:
        usual = marked(Mark.LOSS, FinetuningArguments)
        run = self.settings
        name = f"loss_type: {run.loss_type}" if "loss_type" in self.reads else f"stage: {run.stage}"
        if faults := [
            SettingError(
                key, f"The loss of {name} does not use it. Remove it, or choose a loss that does."
            )
            for key, value in marked(Mark.LOSS, run).items()
            if value != usual[key] and key not in self.reads
        ]:
            raise WrongSettings(faults)

    def notes(self) -> list[str]:
        """What a user should hear of these settings as a run starts."""
        return []

    def check(self, dataset: Dataset) -> None:
        """Raise if rows lack what this loss needs."""

    def scores_digest(self, dataset: Dataset) -> str | None:
        """Of the rows' scores, if this loss reads them. No token shows that they have changed."""
        return None

    def add_references(
        self, initial: Model, batches: Iterable[PlannedBatch], whole: Dataset | None = None
    ) -> None:
        """Every rank calls this. Once `whole` has its references, later batches are passed over."""

    def survey(self, model: Model, batches: Iterable[Batch]) -> None:
        """Look at this rank's batches of a step, or of an evaluation source, before their `sums`.

        Every rank calls this.
        """

    def targets(self, batch: Batch) -> NDArray[Any] | None:
        """Real numbers that `sums` needs on the device. Runs in the thread that makes batches."""
        return None

    def sums(self, scores: Tensor, batch: Batch, targets: Tensor | None) -> Tensor:
        """A vector that adds up over batches, from the labels' log-probabilities."""
        raise NotImplementedError

    def metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        """`loss`, and whatever else is logged. Linear in `sums`. One without rows is left out."""
        raise NotImplementedError

    def prepare(self, model: Model, batch: Batch) -> HostInput:
        return model.prepare(flatten(batch.forest), self.targets(batch))


def build_loss(run: FinetuningArguments, dims: ParallelDims) -> Loss:
    line = registry.STAGES[run.stage].loss or registry.LOSS_TYPES[run.loss_type].loss
    return registry.load(line)(run, dims)


def pooled(own: Iterable[NDArray[Any]], dims: ParallelDims) -> NDArray[np.float64]:
    """The rows of all ranks' arrays."""
    rows = [row for array in own for row in array.tolist()]
    return np.array([row for part in dims.all_gather(rows) for row in part])
