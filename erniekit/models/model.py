"""What the trainer, the losses and generation need from a model of any family."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from numpy.typing import NDArray
from paddle import Tensor, nn

from erniekit.data.batches.flat import Flat
from erniekit.errors import ConfigError
from erniekit.messages import did_you_mean
from erniekit.models.inputs import HostInput, ModelInput, Pictures
from erniekit.models.layers import Stack, TokenTable
from erniekit.models.rotary import RotaryTable
from erniekit.models.shape import Shape
from erniekit.ops.attention import Layout
from erniekit.ops.reference import Ops


class Model(nn.Layer):
    """Its layers are named as in `transformers`, so weights map one to one."""

    def __init__(self, shape: Shape, ops: Ops) -> None:
        super().__init__()
        self.shape, self.ops = shape, ops
        self.rotary = RotaryTable(shape.rope.frequencies(shape.head_dim), shape.rope_axes())
        #: Whether training computes each layer again in the backward pass, to save memory.
        self.recomputes = False
        #: The paths of frozen parameters that are 0, whatever the base's files hold.
        self.zeroed: set[str] = set()
        self._frozen_layers: set[str] = set()

    @property
    def head(self) -> TokenTable:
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

    def lora_targets(self, names: Sequence[str] = ()) -> list[str]:
        """The paths of the linear layers that these names mean, or of all that may be adapted."""
        layers = self.named_sublayers()
        paths = [path for path, layer in layers if isinstance(layer, nn.Linear | Stack)]
        chosen = set() if names else {*paths} - self._frozen_layers
        for name in names:
            if not (free := {*self._meant(name, paths)} - self._frozen_layers):
                raise ConfigError(
                    f"lora_target_modules: {name!r} means layers that freeze_config freezes. "
                    "Change one of the two."
                )
            chosen |= free
        return [path for path in paths if path in chosen]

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
        """Have what frozen parts make of a picture kept for its next showing."""

    def _meant(self, name: str, paths: list[str]) -> list[str]:
        if found := [path for path in paths if is_meant(name, path)]:
            return found
        known = dict.fromkeys(path.rpartition(".")[2] for path in paths)
        raise ConfigError(
            f"lora_target_modules: No layer that can be adapted is named {name!r}."
            f"{did_you_mean(name, known)} There are {', '.join(known)}."
        )

    def prepare(self, flat: Flat, targets: NDArray[Any] | None = None) -> HostInput:
        heads = self.shape.num_attention_heads, self.shape.num_key_value_heads
        attention = self.ops.attention(Layout(flat.visible_until, flat.sizes, *heads))
        return HostInput(flat, attention, targets, self.pictures_of(flat))

    def pictures_of(self, flat: Flat, held: dict[bytes, Tensor] | None = None) -> Pictures | None:
        return None

    def upload(self, prepared: HostInput) -> ModelInput:
        self.rotary.reach(prepared.depth)
        return prepared.upload()

    def forward(self, inputs: ModelInput) -> Tensor:
        """The log-probability of each label."""
        score = partial(self.ops.label_scores, labels=inputs.labels)
        scores = self.head(score, self.hidden_states(inputs))
        return scores * 0 if inputs.is_padding else scores

    def results(self, inputs: ModelInput) -> Tensor:
        """For evaluation, [2, labels]: the same, and 1 where a label is the likeliest token."""
        judge = partial(self.ops.label_results, labels=inputs.labels)
        results = self.head(judge, self.hidden_states(inputs))
        return results * 0 if inputs.is_padding else results

    def logits(self, inputs: ModelInput) -> Tensor:
        """[scored positions, vocabulary]"""
        return self.head(self.ops.logits, self.hidden_states(inputs))

    def trained_parameters(self) -> dict[str, Tensor]:
        return {path: p for path, p in self.named_parameters() if not p.stop_gradient}


def is_meant(name: str, path: str) -> bool:
    return fnmatchcase(f".{path}", f"*.{name}")
