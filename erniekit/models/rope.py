"""Rotary position embeddings (RoPE): their config, and the cos and sin tables on the device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_MIN_TABLE_LENGTH = 2048


def rope_options(hf_config: Mapping[str, Any], layer_type: str | None = None) -> dict[str, Any]:
    """Collect the RoPE keys of a config.json, whichever release of `transformers` wrote it.

    `layer_type` is for a model whose `rope_parameters` has an entry for each type of layer.
    """
    options = {"rope_theta": hf_config.get("rope_theta", 10000.0)}
    if "partial_rotary_factor" in hf_config:
        options["partial_rotary_factor"] = hf_config["partial_rotary_factor"]
    given = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    given = given.get(layer_type, given)
    options |= {key: value for key, value in given.items() if value is not None}
    return {"rope_type": options.get("type", "default")} | options


@dataclass(frozen=True, kw_only=True)
class Rope:
    """The hyperparameters of RoPE and its scaling. Each has a stored key, as in config.py."""

    #: How many channels of a head rotate.
    dim: int = field(metadata={"key": "rope_dim"})
    rope_theta: float = field(metadata={"key": "rope_theta"})
    rope_type: str = field(default="default", metadata={"key": "rope_type"})
    #: The type's own numbers, in the order in which `frequencies` takes them.
    rope_scaling: tuple[float, ...] = field(default=(), metadata={"key": "rope_scaling"})
    #: Whether neighbouring channels rotate together, and not one from each half.
    rope_interleaved: bool = field(default=False, metadata={"key": "rope_interleaved"})
    #: The factor on cos and sin.
    attention_factor: float = field(default=1.0, metadata={"key": "rope_attention_factor"})

    @classmethod
    def from_hf(
        cls,
        hf_config: Mapping[str, Any],
        head_dim: int,
        *,
        layer_type: str | None = None,
        interleaved: bool = False,
    ) -> "Rope":
        options = rope_options(hf_config, layer_type)
        kind, share = options["rope_type"], options.get("partial_rotary_factor", 1)
        # Under `proportional`, the channels that do not turn have a frequency of 0.
        dim = head_dim if kind == "proportional" else int(head_dim * share)
        if dim % 2 or not 0 < dim <= head_dim:
            raise ValueError(f"its RoPE turns {dim} of {head_dim} channels")
        scaling, attention_factor = _read_scaling(hf_config, options)
        rope = cls(
            dim=dim,
            rope_theta=float(options["rope_theta"]),
            rope_type=kind,
            rope_scaling=tuple(map(float, scaling)),
            rope_interleaved=interleaved,
            attention_factor=float(options.get("attention_factor", attention_factor)),
        )
        rope.frequencies()  # Wrong numbers fail here, and not once the weights are fetched.
        return rope

    @property
    def max_length(self) -> float:
        """LongRoPE switches to other frequencies for a whole batch once its longest row is longer.

        A row's result would then depend on the others, so only the short ones are implemented.
        """
        return self.rope_scaling[0] if self.rope_type == "longrope" else math.inf

    def max_context(self, max_position_embeddings: float) -> float:
        """Return the longest sequence that this scaling is meant for."""
        if self.rope_type == "linear":
            return max_position_embeddings * self.rope_scaling[0]
        if self.rope_type == "yarn":
            factor, context, *_ = self.rope_scaling
            return max(max_position_embeddings, factor * context)
        return max_position_embeddings

    def frequencies(self) -> NDArray[np.float32]:
        """Return the inverse frequency of each channel that rotates."""
        pairs = np.arange(self.dim // 2)
        frequencies = self.rope_theta ** -(2 * pairs / self.dim)
        if self.rope_type == "linear":
            frequencies /= self.rope_scaling[0]
        elif self.rope_type == "llama3":
            # High frequencies stay, low ones are divided by `factor`, and the rest are blended.
            factor, low, high, context = self.rope_scaling
            turns = context * frequencies / (2 * np.pi)
            frequencies *= np.interp(turns, (low, high), (1 / factor, 1))
        elif self.rope_type == "yarn":
            frequencies *= np.interp(pairs, self._yarn_ramp(), (1, 1 / self.rope_scaling[0]))
        elif self.rope_type == "longrope":
            frequencies /= self.rope_scaling[1:]
        elif self.rope_type == "proportional":
            share, factor = self.rope_scaling
            frequencies = np.where(pairs < share * self.dim // 2, frequencies / factor, 0)
        return self.by_channel(frequencies).astype(np.float32)

    def by_channel(self, by_pair: Any) -> NDArray[Any]:
        """Give both channels of each pair its value."""
        return np.repeat(by_pair, 2) if self.rope_interleaved else np.tile(by_pair, 2)

    def _yarn_ramp(self) -> tuple[float, float]:
        """Return the pairs between which YaRN blends, by their turns in the original context."""
        _, context, beta_fast, beta_slow, truncates = self.rope_scaling
        first, last = (
            self.dim / 2 * math.log(context / (2 * math.pi * turns), self.rope_theta)
            for turns in (beta_fast, beta_slow)
        )
        if truncates:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.dim - 1)
        return first, max(last, first + 0.001)


def yarn_magnitude(factor: float, mscale: float = 1) -> float:
    """Return by how much YaRN sharpens attention, for a context that is `factor` times as long."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _read_scaling(
    hf_config: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[Sequence[Any], float]:
    """Return a type's `rope_scaling` and its default `attention_factor`."""
    kind = options["rope_type"]
    if kind == "linear":
        return [options["factor"]], 1
    if kind == "llama3":
        keys = ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_CONTEXT)
        return [options[key] for key in keys], 1
    if kind == "proportional":
        return [options.get("partial_rotary_factor", 1), options.get("factor", 1)], 1
    if kind == "default":
        return [], 1
    # The top level's value wins, as in `transformers`.
    context = hf_config.get(_ORIGINAL_CONTEXT) or options.get(_ORIGINAL_CONTEXT)
    context = context or hf_config["max_position_embeddings"]
    factor = options.get("factor") or hf_config["max_position_embeddings"] / context
    if kind == "longrope":
        return [context, *options["short_factor"]], math.sqrt(1 + math.log(max(factor, 1), context))
    magnitude = yarn_magnitude(factor)
    if options.get("mscale") and options.get("mscale_all_dim"):
        magnitude = yarn_magnitude(factor, options["mscale"])
        magnitude /= yarn_magnitude(factor, options["mscale_all_dim"])
    betas = options.get("beta_fast") or 32, options.get("beta_slow") or 1
    return [factor, context, *betas, options.get("truncate", True)], magnitude


class RotaryTable:
    """The cos and sin of every position, grown on demand.

    It is neither a layer nor a buffer, so that mixed precision leaves it in float32.
    """

    def __init__(self, rope: Rope, mrope_axes: Sequence[int] = ()) -> None:
        """With M-RoPE a token has three positions, and `mrope_axes` says which each pair takes."""
        self._frequencies, self._factor = rope.frequencies(), np.float32(rope.attention_factor)
        self._masks = []
        if mrope_axes:
            axes = rope.by_channel(mrope_axes)
            self._masks = [paddle.to_tensor(axes == axis, "float32") for axis in range(3)]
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
        self._cos, self._sin = (
            paddle.to_tensor(f(angles) * self._factor) for f in (np.cos, np.sin)
        )
