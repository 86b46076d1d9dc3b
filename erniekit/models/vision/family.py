"""What a family that takes pictures is. It has a line in registry.py's PROCESSORS too."""

from collections.abc import Iterator, Mapping
from typing import Any

from erniekit.models.family import Family, without_nulls
from erniekit.models.rotary import rope_options
from erniekit.models.store.stored import Source

_OF_THE_TOWER = {
    "hidden_act": ("gelu_pytorch_tanh",),
    "attention_dropout": (0,),
    "num_channels": (3,),
    "in_channels": (3,),
}


class VisionFamily(Family):
    """`given` has the decoder's keys at its top, wherever config.json has them."""

    implemented = {
        **{key: values for key, values in Family.implemented.items() if key != "vision_config"},
        "sliding_window": (),
    }
    #: Those of the tower's class in `transformers`.
    tower_defaults: Mapping[str, Any] = {}

    def given(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        top, decoder = without_nulls(settings), without_nulls(settings.get("text_config") or {})
        tower = {**self.tower_defaults, **without_nulls(top.get("vision_config", {}))}
        of_the_whole = {key: top[key] for key in ("tie_word_embeddings",) if key in top}
        own = {"vision_config": tower, "architectures": top.get("architectures", ())}
        return {**self.defaults, **top, **decoder, **of_the_whole, **own}

    def not_implemented(self, given: Mapping[str, Any]) -> Iterator[str]:
        others = [name for name in given["architectures"] if name != self.class_name]
        yield from super().not_implemented({**given, "architectures": others})
        for key, implemented in _OF_THE_TOWER.items():
            if given["vision_config"].get(key, implemented[0]) not in implemented:
                yield f"the tower's {key}: {given['vision_config'][key]}"

    def saved_as(self, path: str, source: Source) -> Source:
        return source


def tower_theta(tower: Mapping[str, Any]) -> float:
    return float(rope_options(tower)["rope_theta"])
