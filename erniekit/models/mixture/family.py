"""What a family with a mixture of experts is."""

import re
from collections.abc import Mapping
from typing import Any

from erniekit.messages import some_of
from erniekit.models.family import Family
from erniekit.models.mixture.layers import Names
from erniekit.models.mixture.model import MixtureModel
from erniekit.models.mixture.shape import ExpertShape, MixtureShape
from erniekit.models.model import Model
from erniekit.models.shape import Shape
from erniekit.models.store.stored import Source, Stacked, Stored
from erniekit.ops.reference import Ops

_OF_AN_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")


class MixtureFamily(Family):
    implemented = {
        key: values for key, values in Family.implemented.items() if "experts" not in key
    }
    #: The family that it is, but for the experts.
    dense: Family
    names = Names()

    def experts(self, given: Mapping[str, Any]) -> ExpertShape:
        raise NotImplementedError

    def shape(self, given: Mapping[str, Any]) -> Shape:
        return MixtureShape.of(self.dense.shape(given), self.experts(given))

    def build(self, shape: Shape, ops: Ops) -> Model:
        assert isinstance(shape, MixtureShape)
        return MixtureModel(shape, ops, self.names)

    def parameters(self, shape: Shape, tensors: list[Stored]) -> Mapping[str, Source]:
        """Stacks the experts that the files hold one by one."""
        assert isinstance(shape, MixtureShape)
        # `transformers` can also save its stacks as it holds them.
        stored = self.dense.parameters(shape, tensors).items()
        sources = {path + ".weight" * path.endswith("_proj"): own for path, own in stored}
        for block in sorted({found[1] for found in map(_OF_AN_EXPERT.fullmatch, sources) if found}):
            for kinds, (height, width) in {
                ("gate", "up"): (shape.experts.width, shape.hidden_size),
                ("down",): (shape.hidden_size, shape.experts.width),
            }.items():
                numbers = range(shape.experts.count)
                paths = [f"{block}.{n}.{kind}_proj.weight" for n in numbers for kind in kinds]
                parts = _taken(sources, paths, [height, width])
                whole = [len(numbers), height * len(kinds), width]
                sources[f"{block}.{'_'.join(kinds)}_proj.weight"] = Stacked(parts, whole)
        return sources

    def saved_as(self, path: str, source: Source) -> Source:
        return source


def _taken(sources: dict[str, Source], paths: list[str], shape: list[int]) -> list[Stored]:
    if lacking := [path for path in paths if path not in sources]:
        raise ValueError(f"lacks {some_of(lacking)}")
    if misfits := [path for path in paths if sources[path].upright_shape != shape]:
        raise ValueError(f"has the wrong shape for {some_of(misfits)}")
    return [part for path in paths for part in sources.pop(path).parts]
