"""The dense decoder that Llama and its relatives share."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.models.config import ModelConfig
from erniekit.models.inputs import ModelInput
from erniekit.models.layers import (
    DecoderLayer,
    Embedding,
    ForwardContext,
    GroupedLinear,
    Linear,
    RMSNorm,
    only,
    packed_of,
    place,
    times,
)
from erniekit.models.model import Model
from erniekit.models.routing import Routing
from erniekit.ops.reference import Ops


class Decoder(Model):
    #: Whether `decoding` may write its layers down once, in the place of `hidden_states`.
    is_replayable = True

    def __init__(self, shape: ModelConfig, ops: Ops, path: str = "model") -> None:
        """`path` is that of the embeddings, the layers and the last norm."""
        super().__init__(shape, ops)
        self._path, stack = path, nn.Layer()
        stack.embed_tokens = Embedding(shape)
        stack.layers = nn.LayerList(list(map(self._layer, range(shape.num_hidden_layers))))
        stack.norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps, ops)
        place(self, path, stack)
        if not shape.tie_word_embeddings:
            self.lm_head = Embedding(shape)

    @property
    def stack(self) -> nn.Layer:
        return attrgetter(self._path)(self)

    @property
    def head(self) -> Embedding:
        return self.stack.embed_tokens if self.shape.tie_word_embeddings else self.lm_head

    def blocks(self) -> list[nn.Layer]:
        return list(dict.fromkeys([self.stack.embed_tokens, *self.stack.layers, self.head]))

    def hidden_states(self, inputs: ModelInput) -> Tensor:
        cos, sin = self.rotary.at(inputs.positions)
        rotate = self.ops.rope(cos, sin, interleaved=self.shape.rope.rope_interleaved)
        context = ForwardContext(
            rotate, inputs.attend, Routing(inputs.watch), self.recomputes and self.training
        )
        hidden, *additions = self._embedded(inputs)
        for number, layer in enumerate(self.stack.layers, 1):
            # No later layer looks at the last one's other positions.
            wanted = inputs.scored if number == self.shape.num_hidden_layers else None
            hidden = layer(hidden, context, wanted)
            for addition in additions[number - 1 : number]:
                hidden = hidden + only(wanted, addition)
        return self._final(hidden)

    def decoding(self, rows: int) -> Callable[[ModelInput], Tensor]:
        # Quantised weights are unpacked by Paddle, whose calls cannot be written down.
        if not self.is_replayable or any(map(packed_of, self.projections())):
            return self.logits
        sizes = rows, self.shape.hidden_size, self.shape.head_dim
        tape = self.ops.tape(*sizes, interleaved=self.shape.rope.rope_interleaved)
        if not tape:
            return self.logits
        context = ForwardContext(tape.rotate, tape.attend, Routing(None))
        for layer in self.stack.layers:
            tape.record(partial(layer, context=context, wanted=None))

        def logits(inputs: ModelInput) -> Tensor:
            [hidden] = self._embedded(inputs)
            hidden = tape.play(hidden, *self.rotary.at(inputs.positions), inputs.attend)
            return self.head(self.ops.logits, self._final(hidden))

        return logits

    def depths(self) -> dict[str, float]:
        """As ERNIEKit counts: the embeddings beside the first layer, and the rest at the top."""
        top = self.shape.num_hidden_layers + 2
        below = self.blocks()[: self.blocks().index(self.stack.layers[0])]
        stack = [*((0, block) for block in below), *enumerate(self.stack.layers)]
        levels = {p.name: level for level, layer in stack for p in layer.parameters()}
        return {path: levels.get(p.name, top) / top for path, p in self.named_parameters()}

    def projections(self) -> list[Tensor]:
        layers = self.stack.sublayers()
        return [layer.weight for layer in layers if isinstance(layer, Linear | GroupedLinear)]

    def _final(self, hidden: Tensor) -> Tensor:
        return times(self.stack.norm(hidden), self.shape.logit_factor)

    def _layer(self, number: int) -> DecoderLayer:
        return DecoderLayer(self.shape, self.ops, number)

    def _embedded(self, inputs: ModelInput) -> Sequence[Tensor]:
        """The first layer's input, and then what is added after each of the first few layers."""
        embedded = self.stack.embed_tokens(functional.embedding, inputs.ids)
        return [times(embedded, self.shape.embedding_factor)]
