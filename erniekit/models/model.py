"""What the trainer, the losses and generation need from a model of any family."""

import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from numpy.typing import NDArray
from paddle import Tensor, nn

from erniekit.data.batching.forest import FlatBatch
from erniekit.errors import ConfigError
from erniekit.models.config import ModelConfig
from erniekit.models.inputs import HostInput, ImageBatch, ModelInput
from erniekit.models.layers import Embedding, GroupedLinear
from erniekit.models.rope import RotaryTable
from erniekit.ops.attention import AttentionLayout
from erniekit.ops.reference import Ops
from erniekit.utils.text import did_you_mean


class Model(nn.Layer):
    """Its layers are named as in `transformers`, so weights map one to one."""

    def __init__(self, shape: ModelConfig, ops: Ops) -> None:
        super().__init__()
        self.shape, self.ops = shape, ops
        self.rotary = RotaryTable(shape.rope.frequencies(shape.head_dim), shape.rope_axes())
        #: Whether training computes each layer again in the backward pass, to save memory.
        self.recomputes = False
        #: The paths of frozen parameters that are 0, whatever the base's files hold.
        self.zeroed: set[str] = set()

    @property
    def head(self) -> Embedding:
        raise NotImplementedError

    def blocks(self) -> list[nn.Layer]:
        """The layers that sharding makes whole one at a time, in the order of their first use.

        Every pass calls each of them, and their matrices are used only within those calls.
        """
        raise NotImplementedError

    def hidden_states(self, inputs: ModelInput) -> Tensor:
        """The final states of the scored positions."""
        raise NotImplementedError

    def depths(self) -> dict[str, float]:
        """For each parameter's path, how far it is from the input: 0 to 1 at the head."""
        raise NotImplementedError

    def projections(self) -> list[Tensor]:
        """The weights of the decoder's linear layers and experts, which may be quantised."""
        raise NotImplementedError

    def tables(self) -> list[str]:
        """The paths of the embeddings, and then of the head unless that is the same."""
        paths = [path for path, layer in self.named_sublayers() if isinstance(layer, Embedding)]
        return sorted(paths, key=lambda path: path == "lm_head")

    def lora_targets(self, names: Sequence[str] = ()) -> list[str]:
        """The paths of the linear layers that these names mean, or of all that may be adapted."""
        layers = dict(self.named_sublayers())
        paths = [
            path for path, layer in layers.items() if isinstance(layer, nn.Linear | GroupedLinear)
        ]
        frozen = {path for path in paths if layers[path].weight.stop_gradient}
        chosen = set() if names else {*paths} - frozen
        for name in names:
            meant = self._meant(name, paths)
            if not meant:
                raise _unknown("lora_target_modules", "layer that can be adapted", name, paths)
            if frozen.issuperset(meant):
                raise ConfigError(
                    f"lora_target_modules: {name!r} means layers that freeze_config or "
                    "freeze_modules freezes. Change one of the two."
                )
            chosen |= {*meant} - frozen
        return [path for path in paths if path in chosen]

    def parameters_in(self, names: Sequence[str], key: str) -> set[str]:
        """The paths of those in the modules that a setting names."""
        modules, found = [path for path, _ in self.named_sublayers()], set()
        for name in names:
            meant = self.tables()[-1:] if name == "lm_head" else self._meant(name, modules)
            if not meant:
                raise _unknown(key, "module", name, modules)
            starts = tuple(f"{path}." for path in meant)
            found |= {path for path, _ in self.named_parameters() if path.startswith(starts)}
        return found

    def freeze(self, parts: Collection[str]) -> None:
        """`parts` are the words of `freeze_config`. Call this before adapters are added."""
        if parts:
            raise ConfigError("freeze_config: This model has no tower, and so no parts. Remove it.")

    def drop_corrections(self) -> None:
        """Have routers choose experts without a correction bias. Call this before loading."""

    def exact_parameters(self) -> list[str]:
        """The paths of those that are float32 in any precision."""
        return []

    def keep_features(self, most_bytes: int, *, of_training: bool) -> None:
        """Have what frozen parts make of an image kept for its next showing."""

    def _meant(self, name: str, paths: list[str]) -> list[str]:
        return [path for path in paths if is_meant(name, path)]

    def prepare(self, flat: FlatBatch, targets: NDArray[Any] | None = None) -> HostInput:
        heads = self.shape.num_attention_heads, self.shape.num_key_value_heads
        attention = self.ops.attention(AttentionLayout(flat.visible_until, flat.sizes, *heads))
        return HostInput(flat, attention, targets, self.images_of(flat))

    def images_of(
        self, flat: FlatBatch, held: dict[bytes, Tensor] | None = None
    ) -> ImageBatch | None:
        return None

    def upload(self, prepared: HostInput) -> ModelInput:
        self.rotary.reach(prepared.depth)
        return prepared.upload()

    def forward(self, inputs: ModelInput) -> Tensor:
        """The log-probability of each label."""
        score = partial(self.ops.label_scores, labels=inputs.labels)
        scores = self.head(score, self.hidden_states(inputs), inputs.labels)
        return scores * 0 if inputs.is_padding else scores

    def results(self, inputs: ModelInput) -> Tensor:
        """For evaluation, [2, labels]: the same, and 1 where a label is the likeliest token."""
        judge = partial(self.ops.label_results, labels=inputs.labels)
        results = self.head(judge, self.hidden_states(inputs))
        return results * 0 if inputs.is_padding else results

    def logits(self, inputs: ModelInput) -> Tensor:
        """[scored positions, vocabulary]"""
        return self.head(self.ops.logits, self.hidden_states(inputs))

    def decoding(self, rows: int) -> Callable[[ModelInput], Tensor]:
        """`logits` for passes of `rows` tokens of text, all scored, while the weights stay."""
        return self.logits

    def trained_parameters(self) -> dict[str, Tensor]:
        return {path: p for path, p in self.named_parameters() if not p.stop_gradient}


def is_meant(name: str, path: str) -> bool:
    """A name is the end of a path, with wildcards, and perhaps with a range such as 0-11."""
    names = [name]
    if span := re.search(r"(\d{1,6})-(\d{1,6})(?![^\[]*\])", name):
        inside = (n for n in re.findall(r"\d+", path) if int(span[1]) <= int(n) <= int(span[2]))
        names = [name[: span.start()] + number + name[span.end() :] for number in inside]
    return any(fnmatchcase(f".{path}", f"*.{own}") for own in names)


def _unknown(key: str, kind: str, name: str, paths: list[str]) -> ConfigError:
    ends = (re.sub(r".*\.(?=\D)", "", path) for path in paths)
    known = dict.fromkeys(re.sub(r"\.\d+$", ".N", end) for end in ends)
    return ConfigError(
        f"{key}: No {kind} is named {name!r}.{did_you_mean(name, known)} "
        f"There are {', '.join(known)}."
    )
