"""How an answer is drawn, and where it ends. Needs no Paddle."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

from erniekit.config.section import Section
from erniekit.config.values import Amount, Count, Whole

_StopString = Annotated[str, Field(min_length=1, max_length=1000)]


def _stop_strings(given: Any) -> Any:
    """Clients send an empty one for none."""
    listed = [given] if isinstance(given, str) else given
    return [one for one in listed if one != ""] if isinstance(listed, list | tuple) else listed


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid", defer_build=True))
class Sampling(Section):
    max_new_tokens: Count = 512
    #: At 0, always the likeliest token.
    temperature: Amount = 0.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    #: 0 means all.
    top_k: Whole = 0
    #: None draws anew each time.
    seed: int | None = None
    stop: Annotated[
        tuple[_StopString, ...],
        Field(max_length=64),
        BeforeValidator(_stop_strings),
    ] = ()

    def generator(self, row: int = 0) -> np.random.Generator:
        """Each answer has its own, so that no draw depends on the batch."""
        return np.random.default_rng(None if self.seed is None else [self.seed % (1 << 64), row])

    def draw(self, logits: NDArray[Any], random: np.random.Generator) -> int:
        if not self.temperature:
            return int(logits.argmax())
        with np.errstate(over="ignore"):  # A tiny temperature is greedy.
            weights = np.exp((logits - logits.max()).astype(np.float64) / self.temperature)
        if self.top_k or self.top_p < 1:
            ranked = np.sort(weights)[::-1][: self.top_k or None]
            running = np.cumsum(ranked)
            weights[weights < ranked[np.searchsorted(running, self.top_p * running[-1])]] = 0
        # The first to arrive, in a race at these rates. Rounding can then only swap two that tie.
        return int((weights / random.standard_exponential(len(weights))).argmax())
