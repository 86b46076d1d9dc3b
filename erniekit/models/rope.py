"""Rotary position embeddings (RoPE): their config, and the cos and sin tables on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

#: A `rope_type` -> the keys of `rope_scaling` that it needs.
SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_MIN_TABLE_LENGTH = 2048


def rope_options(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the RoPE keys of a config.json, whichever release of `transformers` wrote it."""
    options = {"rope_theta": hf_config.get("rope_theta", 10000.0)}
    options |= hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    return {"rope_type": options.get("type", "default")} | options


@dataclass(frozen=True, kw_only=True)
class Rope:
    """The hyperparameters of RoPE and its scaling. Each has a stored key, as in config.py."""

    rope_theta: float = field(metadata={"key": "rope_theta"})
    rope_type: str = field(default="default", metadata={"key": "rope_type"})
    #: The values of the keys that `SCALINGS` lists for the type.
    rope_scaling: tuple[float, ...] = field(default=(), metadata={"key": "rope_scaling"})
    #: Whether neighbouring channels rotate together, and not one from each half.
    rope_interleaved: bool = field(default=False, metadata={"key": "rope_interleaved"})

    @classmethod
    def from_hf(cls, hf_config: Mapping[str, Any], *, interleaved: bool) -> "Rope":
        options = rope_options(hf_config)
        return cls(
            rope_theta=float(options["rope_theta"]),
            rope_type=options["rope_type"],
            rope_scaling=tuple(float(options[key]) for key in SCALINGS[options["rope_type"]]),
            rope_interleaved=interleaved,
        )

    @property
    def context_scale(self) -> float:
        """The factor by which the context is longer than `max_position_embeddings`."""
        return self.rope_scaling[0] if self.rope_type == "linear" else 1

    def frequencies(self, dim: int) -> NDArray[np.float32]:
        """Return the inverse frequency of each of a head's `dim` channels."""
        frequencies = self.rope_theta ** -(np.arange(0, dim, 2) / dim) / self.context_scale
        if self.rope_type == "llama3":
            # High frequencies stay, low ones are divided by `factor`, and the rest are blended.
            factor, low, high, context = self.rope_scaling
            turns = context * frequencies / (2 * np.pi)
            frequencies *= np.interp(turns, (low, high), (1 / factor, 1))
        paired = frequencies.repeat(2) if self.rope_interleaved else np.tile(frequencies, 2)
        return paired.astype(np.float32)


class RotaryTable:
    """The cos and sin of every position, grown on demand.

    It is neither a layer nor a buffer, so that mixed precision leaves it in float32.
    """

    def __init__(self, frequencies: NDArray[np.float32], axes: Sequence[int] = ()) -> None:
        """With M-RoPE a token has three positions, and `axes` says which each channel takes."""
        self._frequencies = frequencies
        self._masks = []
        if axes:
            self._masks = [paddle.to_tensor(np.equal(axes, axis), "float32") for axis in range(3)]
        self._fill(_MIN_TABLE_LENGTH)

    def extend_to(self, length: int) -> None:
        """Grow the tables, if need be, to hold the positions below `length`."""
        if length > self._cos.shape[0]:
            self._fill(1 << (length - 1).bit_length())

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return cos and sin, [tokens, dim], for positions that are [tokens] or [3, tokens]."""
        with paddle.amp.auto_cast(False):
            return self._lookup(self._cos, positions), self._lookup(self._sin, positions)

    def _lookup(self, table: Tensor, positions: Tensor) -> Tensor:
        if positions.ndim == 1:
            return paddle.gather(table, positions)
        by_axis = paddle.gather(table, positions.flatten()).split([positions.shape[1]] * 3)
        return paddle.add_n([rows * mask for rows, mask in zip(by_axis, self._masks)])

    def _fill(self, length: int) -> None:
        angles = np.outer(np.arange(length, dtype=np.float32), self._frequencies)
        self._cos, self._sin = paddle.to_tensor(np.cos(angles)), paddle.to_tensor(np.sin(angles))
