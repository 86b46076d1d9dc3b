"""Computing something again in the backward pass, in place of keeping what it made on the way."""

from collections.abc import Callable
from typing import Any

from paddle import Tensor
from paddle.distributed.fleet.utils import log_util, recompute

from erniekit.quiet import unlogged


def recomputed(compute: Callable[..., Tensor], *inputs: Any, is_random: bool = True) -> Tensor:
    # Paddle warns in each pass whose input has no gradient, as a first layer's under LoRA.
    with unlogged(log_util.logger.name):
        # Re-entrant recompute gives LoRA no gradient, and breaks a tied head on two ranks.
        return recompute(compute, *inputs, use_reentrant=False, preserve_rng_state=is_random)
