"""What the routers of a mixture of experts leave behind in one pass."""

from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from paddle import Tensor

from erniekit.ops.token_dispatch import TokenDispatch


class RouterScores(NamedTuple):
    """One router's, for all positions, in float32."""

    #: [experts, hidden]
    weight: Tensor
    logits: Tensor
    probabilities: Tensor


class RouterStats(Protocol):
    """Follows the routers through one batch of training. `layer` counts those that have experts."""

    def count(self, layer: int, chosen: NDArray[Any], likeliest: NDArray[Any]) -> None:
        """Both are [positions, experts of each]. A correction bias makes them differ."""

    def measure(self, layer: int, scores: RouterScores) -> Tensor:
        """Returns the probabilities, which carry the gradients of the router's own losses."""


class Routing:
    def __init__(self, watch: RouterStats | None) -> None:
        self.watch = watch
        #: By layer. One that is computed again takes the same ways, and waits for no host.
        self.routes: dict[int, TokenDispatch] = {}
