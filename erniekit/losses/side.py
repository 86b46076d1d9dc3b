"""What a model's layers add to a step's gradient, besides the loss. Dense ones add nothing."""

from collections.abc import Callable, Iterable

from erniekit.data.batches.stream import Batch
from erniekit.models.inputs import HostInput
from erniekit.models.routing import Watch

Passes = Iterable[tuple[Batch, HostInput]]
#: Runs the layers on a batch as training will, but without gradients.
Rehearse = Callable[[Batch, HostInput, Watch], None]


class SideLosses:
    """Of one step. Every rank calls its methods together, in this order."""

    def surveyed(self, passes: Passes, rehearse: Rehearse) -> Passes:
        """The step's batches again, after any look at them that has to come first."""
        return passes

    def watch(self, prepared: HostInput) -> Watch | None:
        """Before each forward pass."""
        return None

    def settle(self, scale: float) -> None:
        """Before each backward pass. `scale` is the factor on the loss."""

    def metrics(self) -> dict[str, float]:
        return {}
