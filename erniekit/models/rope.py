"""Rotary positions: what a config says of them, and their table on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

#: A type of scaling -> the numbers that it needs.
SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_SHORTEST_TABLE = 2048


def rope_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The keys on RoPE, from wherever this release of `transformers` put them."""
    options = {"rope_theta": given.get("rope_theta", 10000.0)}
    options |= given.get("rope_scaling") or given.get("rope_parameters") or {}
    return {"rope_type": options.get("type", "default")} | options


@dataclass(frozen=True, kw_only=True)
class Rope:
    rope_theta: float
    rope_type: str = "default"
    #: The values that SCALINGS names.
    rope_scaling: tuple[float, ...] = ()
    #: Whether neighbouring channels rotate together, and not one from each half.
    rope_interleaved: bool = False

    @classmethod
    def read(cls, given: Mapping[str, Any], *, interleaved: bool) -> "Rope":
        options = rope_options(given)
        return cls(
            rope_theta=float(options["rope_theta"]),
            rope_type=options["rope_type"],
            rope_scaling=tuple(float(options[key]) for key in SCALINGS[options["rope_type"]]),
            rope_interleaved=interleaved,
        )

    @property
    def stretch(self) -> float:
        """How far the context reaches beyond `max_position_embeddings`."""
        return self.rope_scaling[0] if self.rope_type == "linear" else 1

    def frequencies(self, dim: int) -> NDArray[np.float32]:
        """One for each channel."""
        frequencies = self.rope_theta ** -(np.arange(0, dim, 2) / dim) / self.stretch
        if self.rope_type == "llama3":
            # Waves that turn often within the original context stay; slow ones are stretched.
            factor, low, high, context = self.rope_scaling
            turns = context * frequencies / (2 * np.pi)
            frequencies *= np.interp(turns, (low, high), (1 / factor, 1))
        paired = frequencies.repeat(2) if self.rope_interleaved else np.tile(frequencies, 2)
        return paired.astype(np.float32)


class RotaryTable:
    """No layer and no buffer, so that mixed precision leaves it in float32."""

    def __init__(self, frequencies: NDArray[np.float32], axes: Sequence[int] = ()) -> None:
        """Where a token has three positions, `axes` says which of them each channel takes."""
        self._frequencies = frequencies
        self._masks = [
            paddle.to_tensor(np.equal(axes, axis), "float32") for axis in range(3) if axes
        ]
        self._fill(_SHORTEST_TABLE)

    def reach(self, length: int) -> None:
        """Make sure of the positions below `length`."""
        if length > self._cos.shape[0]:
            self._fill(1 << (length - 1).bit_length())

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, [tokens, dim], for positions that are [tokens] or [3, tokens]."""
        with paddle.amp.auto_cast(False):
            return self._rows(self._cos, positions), self._rows(self._sin, positions)

    def _rows(self, table: Tensor, positions: Tensor) -> Tensor:
        if positions.ndim == 1:
            return paddle.gather(table, positions)
        by_axis = paddle.gather(table, positions.flatten()).split([positions.shape[1]] * 3)
        return paddle.add_n([rows * mask for rows, mask in zip(by_axis, self._masks)])

    def _fill(self, length: int) -> None:
        angles = np.outer(np.arange(length, dtype=np.float32), self._frequencies)
        self._cos, self._sin = paddle.to_tensor(np.cos(angles)), paddle.to_tensor(np.sin(angles))
