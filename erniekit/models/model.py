"""What the trainer, the losses and generation need from a model of any family."""

from functools import partial
from typing import Any

from numpy.typing import NDArray
from paddle import Tensor, nn

from erniekit.data.batches.flat import Flat
from erniekit.models.inputs import HostInput, ModelInput
from erniekit.models.layers import TokenTable
from erniekit.models.rotary import RotaryTable
from erniekit.models.shape import Shape
from erniekit.ops.attention import Layout
from erniekit.ops.reference import Ops


class Model(nn.Layer):
    """Its layers are named as in `transformers`, so weights map one to one."""

    def __init__(self, shape: Shape, ops: Ops) -> None:
        super().__init__()
        self.shape, self.ops = shape, ops
        self.rotary = RotaryTable(shape.rope.frequencies(shape.head_dim))
        #: Whether training computes each layer again in the backward pass, to save memory.
        self.recomputes = False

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

    def lora_targets(self) -> list[str]:
        """The paths of the linear layers that LoRA adapts."""
        raise NotImplementedError

    def prepare(self, flat: Flat, targets: NDArray[Any] | None = None) -> HostInput:
        heads = self.shape.num_attention_heads, self.shape.num_key_value_heads
        attention = self.ops.attention(Layout(flat.visible_until, flat.sizes, *heads))
        return HostInput(flat, attention, targets)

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
