"""A decoder in which some layers have experts in the place of their MLP."""

from collections.abc import Sequence

from erniekit.errors import ConfigError
from erniekit.models.decoder import Decoder
from erniekit.models.layers import DecoderLayer
from erniekit.models.mixture.layers import MixtureLayer, Names
from erniekit.models.mixture.shape import MixtureShape
from erniekit.models.model import is_meant
from erniekit.ops.reference import Ops

_FUSED, _HALVES = "gate_up_proj", ("gate_proj", "up_proj")


class MixtureModel(Decoder):
    shape: MixtureShape
    is_replayable = False  # Experts are chosen anew for each token.

    def __init__(self, shape: MixtureShape, ops: Ops, names: Names) -> None:
        self.__dict__["_names"] = names
        super().__init__(shape, ops)
        if shape.experts.ignores_correction:
            self.drop_corrections()

    def drop_corrections(self) -> None:
        self.zeroed |= {path for path, _ in self.named_parameters() if ".moe_statics." in path}

    def exact_parameters(self) -> list[str]:
        layers = ("moe_statics", *[self._names.router] * self.shape.experts.has_exact_router)
        return [path for path, _ in self.named_parameters() if path.split(".")[-2] in layers]

    def lora_targets(self, names: Sequence[str] = ()) -> list[str]:
        """The experts' gate and up projections are one layer, so they are adapted together."""
        targets = super().lora_targets(names)
        for path in (path for path in targets if names and path.endswith(_FUSED)):
            whole, *halves = (
                any(is_meant(name, own) for name in names) for own in _spellings(path)
            )
            if not (whole or all(halves)):
                raise ConfigError(
                    f"lora_target_modules: The experts' {' and '.join(_HALVES)} share one "
                    f"adapter, and only {_HALVES[halves[1]]} is named. Name both, or neither."
                )
        return targets

    def parameters_in(self, names: Sequence[str], key: str) -> set[str]:
        found = super().parameters_in(names, key)
        for experts in {path.partition(".experts.")[0] for path in found if ".experts." in path}:
            if sum(path.startswith(f"{experts}.experts.") for path in found) == 1:
                raise ConfigError(
                    f"{key}: A layer's experts are one module. Name `experts`, or a path that "
                    "leaves them out."
                )
        return found

    def _meant(self, name: str, paths: list[str]) -> list[str]:
        return [path for path in paths if any(is_meant(name, own) for own in _spellings(path))]

    def _layer(self, number: int) -> DecoderLayer:
        if number not in self.shape.experts.layers:
            return super()._layer(number)
        return MixtureLayer(self.shape, self.ops, number, self._names)


def _spellings(path: str) -> list[str]:
    return [path, *(path.replace(_FUSED, half) for half in _HALVES)]
