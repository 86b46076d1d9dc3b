"""The sizes and switches of a mixture of experts."""

import dataclasses
from typing import Any

from erniekit.models.shape import Shape

MOST_EXPERTS = 1 << 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertShape:
    count: int
    #: How many of them each token is given to.
    chosen: int
    width: int
    #: The numbers of the layers that have them. The others are dense.
    layers: tuple[int, ...]
    #: Of the one MLP that every token passes through besides.
    shared_width: int = 0
    #: Whether a token's shares are divided by their sum, and the least that this counts as.
    normalises: bool = True
    least_sum: float = 0.0
    #: Whether a frozen bias on the probabilities has a say in the choice.
    has_correction: bool = False
    #: Whether that bias counts as 0, so that the files need not have it.
    ignores_correction: bool = False
    #: Whether the router stays in float32 in a model of half precision.
    has_exact_router: bool = False

    def __post_init__(self) -> None:
        sizes = self.chosen, self.count, self.width
        if not all(isinstance(size, int) for size in sizes) or self.width < 1:
            raise ValueError(f"its experts' sizes are {sizes}")
        if not 1 <= self.chosen <= self.count <= MOST_EXPERTS:
            raise ValueError(f"it chooses {self.chosen} of {self.count} experts")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixtureShape(Shape):
    experts: ExpertShape

    @classmethod
    def of(cls, dense: Shape, experts: ExpertShape) -> "MixtureShape":
        return cls(**vars(dense), experts=experts)

    def described(self) -> dict[str, Any]:
        fields = super().described()
        experts = fields.pop("experts") | {"layers": list(self.experts.layers)}
        return fields | {f"experts' {name}": value for name, value in experts.items()}
