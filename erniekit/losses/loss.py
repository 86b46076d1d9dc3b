"""What a loss is: sums over a batch, divided by counts that the plan knows for the whole step.

So no split into batches, packs or ranks can change a loss or its gradient.
"""

from collections import Counter
from typing import Any

from numpy.typing import NDArray
from paddle import Tensor

from erniekit import registry
from erniekit.config import FinetuningArguments
from erniekit.data.batches.flat import flatten
from erniekit.data.batches.stream import Batch
from erniekit.losses.references import References
from erniekit.models.inputs import HostInput
from erniekit.models.model import Model


class Loss:
    #: Whether it compares answers with their scores under the initial weights.
    needs_reference = False
    #: Those of its `metrics` of which higher is better, and which can choose the best step.
    figures: tuple[str, ...] = ()

    def __init__(self, settings: FinetuningArguments) -> None:
        self.settings = settings
        self.references = References()

    def notes(self) -> list[str]:
        """What a user should hear of these settings as a run starts."""
        return []

    def targets(self, batch: Batch) -> NDArray[Any] | None:
        """Real numbers that `sums` needs on the device. Runs in the thread that makes batches."""
        return None

    def sums(self, scores: Tensor, batch: Batch, targets: Tensor | None) -> Tensor:
        """A vector that adds up over batches, from the labels' log-probabilities."""
        raise NotImplementedError

    def metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        """`loss`, and whatever else is logged. Linear in `sums`."""
        raise NotImplementedError

    def prepare(self, model: Model, batch: Batch) -> HostInput:
        return model.prepare(flatten(batch.forest), self.targets(batch))


def loss_of(run: FinetuningArguments) -> Loss:
    line = registry.STAGES[run.stage].loss or registry.LOSS_TYPES[run.loss_type].loss
    return registry.load(line)(run)
