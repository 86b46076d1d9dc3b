"""The sizes and switches of a vision model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from erniekit.models.shape import Shape


@dataclasses.dataclass(frozen=True, kw_only=True)
class TowerShape:
    width: int
    inner_width: int
    layers: int
    heads: int
    epsilon: float
    patch: int
    #: The side of the table of positions, in patches.
    table_side: int
    #: This many patches along each side become one token.
    merge: int
    #: How that table is fitted to a grid: not at all, or by the `centres` or `corners` of both.
    fitting: str | None = None
    #: Of the RoPE over rows and columns, if there is one.
    rope_theta: float | None = None
    #: A picture is given as this many equal frames, where the kernel has an axis for time.
    frames: int | None = None
    #: The layers whose outputs also go to the decoder, one after each of its first layers.
    taps: tuple[int, ...] = ()

    @classmethod
    def read(cls, given: Mapping[str, Any], **own: Any) -> "TowerShape":
        """From a `vision_config` with SigLIP's names."""
        return cls(
            width=given["hidden_size"],
            inner_width=given["intermediate_size"],
            layers=given["num_hidden_layers"],
            heads=given["num_attention_heads"],
            epsilon=given.get("layer_norm_eps", 1e-6),
            patch=given["patch_size"],
            **own,
        )

    @property
    def cell_width(self) -> int:
        return self.width * self.merge**2


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionShape(Shape):
    tower: TowerShape
    #: For each of RoPE's frequencies, 0 for time, 1 for the row or 2 for the column.
    frequency_axes: tuple[int, ...] = ()

    @classmethod
    def of(cls, decoder: Shape, tower: TowerShape, axes: tuple[int, ...] = ()) -> "VisionShape":
        return cls(**vars(decoder), tower=tower, frequency_axes=axes)

    def rope_axes(self) -> tuple[int, ...]:
        return self.frequency_axes * 2

    def described(self) -> dict[str, Any]:
        fields = super().described()
        tower = fields.pop("tower") | {"taps": list(self.tower.taps)}
        return fields | {f"tower {name}": value for name, value in tower.items()}
