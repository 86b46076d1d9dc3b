"""Gradient checkpointing, which the setting `recompute` turns on for every layer."""

from collections.abc import Callable
from typing import Any

from paddle import Tensor
from paddle.distributed.fleet.utils import log_util, recompute

from erniekit.utils.process import mute_logger


def gradient_checkpoint(
    compute: Callable[..., Tensor], *inputs: Any, is_random: bool = True
) -> Tensor:
    """Call `compute` with gradient checkpointing: it runs again in the backward pass."""
    # Paddle warns in each pass whose input has no gradient, as a first layer's under LoRA.
    with mute_logger(log_util.logger.name):
        # Re-entrant recompute gives LoRA no gradient, and breaks a tied head on two ranks.
        return recompute(compute, *inputs, use_reentrant=False, preserve_rng_state=is_random)
