"""The dense decoder that Llama and its relatives share."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.models import layers
from erniekit.models.config import ModelConfig
from erniekit.models.inputs import ModelInput
from erniekit.models.model import Model
from erniekit.ops.attention import Attend
from erniekit.ops.reference import Ops, Rotate


class Decoder(Model):
    """Embeddings, a stack of decoder layers, a final norm and the LM head."""

    def __init__(self, config: ModelConfig, ops: Ops, path: str = "model") -> None:
        """`path` is that of the embeddings, the layers and the last norm."""
        super().__init__(config, ops)
        self._path = path
        stack = nn.Layer()
        stack.embed_tokens = layers.Embedding(config)
        stack.layers = nn.LayerList([self._build_layer(n) for n in range(config.num_hidden_layers)])
        stack.norm = layers.RMSNorm(config.hidden_size, config.rms_norm_eps, ops)
        layers.place(self, path, stack)
        if not config.tie_word_embeddings:
            self.lm_head = layers.Embedding(config)

    @property
    def stack(self) -> nn.Layer:
        """The layer that holds `embed_tokens`, `layers` and `norm`."""
        return attrgetter(self._path)(self)

    @property
    def head(self) -> layers.Embedding:
        return self.stack.embed_tokens if self.config.tie_word_embeddings else self.lm_head

    def blocks(self) -> list[nn.Layer]:
        return list(dict.fromkeys([self.stack.embed_tokens, *self.stack.layers, self.head]))

    def hidden_states(self, inputs: ModelInput) -> Tensor:
        cos, sin = self.rotary.cos_sin(inputs.positions)
        hidden, *additions = self._embed(inputs)
        if inputs.captured_layers and not additions:
            return self._final_norm(inputs.captured_layers(hidden, cos, sin, inputs.attend))
        rotate = self.ops.rope(cos, sin, interleaved=self.config.rope.rope_interleaved)
        recompute = self.gradient_checkpointing and self.training
        context = layers.ForwardContext(rotate, inputs.attend, {}, inputs.router_stats, recompute)
        for number, layer in enumerate(self.stack.layers, 1):
            # No later layer looks at the last one's other positions.
            output_rows = inputs.scored if number == self.config.num_hidden_layers else None
            hidden = layer(hidden, context, output_rows)
            if additions:
                hidden = hidden + layers.select_rows(output_rows, additions.pop(0))
        return self._final_norm(hidden)

    def decoding(self, rows: int) -> Callable[[ModelInput], Tensor]:
        """Return `logits`, with the layers captured by the back end where it can do that."""
        if type(self).hidden_states is not Decoder.hidden_states:
            return self.logits  # It may run the layers in a way that a capture would miss.
        functions = [partial(_run_layer, layer) for layer in self.stack.layers]
        sizes = rows, self.config.hidden_size, self.config.head_dim
        interleaved = self.config.rope.rope_interleaved
        with paddle.no_grad():
            captured = self.ops.capture_layers(functions, *sizes, interleaved=interleaved)
        return lambda inputs: self.logits(inputs._replace(captured_layers=captured))

    def depths(self) -> dict[str, float]:
        """Count as ERNIEKit does: the embeddings with the first layer, and the rest at the top."""
        top = self.config.num_hidden_layers + 2
        below = self.blocks()[: self.blocks().index(self.stack.layers[0])]
        stack = [*((0, block) for block in below), *enumerate(self.stack.layers)]
        levels = {p.name: level for level, layer in stack for p in layer.parameters()}
        return {path: levels.get(p.name, top) / top for path, p in self.named_parameters()}

    def projections(self) -> list[Tensor]:
        kinds = layers.Linear | layers.GroupedLinear
        return [layer.weight for layer in self.stack.sublayers() if isinstance(layer, kinds)]

    def _final_norm(self, hidden: Tensor) -> Tensor:
        return layers.scale(self.stack.norm(hidden), self.config.logit_multiplier)

    def _build_layer(self, number: int) -> layers.DecoderLayer:
        return layers.DecoderLayer(self.config, self.ops, number)

    def _embed(self, inputs: ModelInput) -> Sequence[Tensor]:
        """Return the first layer's input, then what is added after each of the first layers."""
        embedded = self.stack.embed_tokens(functional.embedding, inputs.ids)
        return [layers.scale(embedded, self.config.embedding_multiplier)]


def _run_layer(
    layer: layers.DecoderLayer, hidden: Tensor, rotate: Rotate, attend: Attend
) -> Tensor:
    return layer(hidden, layers.ForwardContext(rotate, attend, {}), None)
