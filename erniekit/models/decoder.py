"""The dense decoder that Llama and its relatives share."""

from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.models.inputs import ModelInput
from erniekit.models.layers import Context, DecoderLayer, RMSNorm, TokenTable
from erniekit.models.model import Model
from erniekit.models.shape import Shape
from erniekit.ops.reference import Ops


class Decoder(Model):
    def __init__(self, shape: Shape, ops: Ops) -> None:
        super().__init__(shape, ops)
        self.model = nn.Layer()
        self.model.embed_tokens = TokenTable(shape)
        layers = [DecoderLayer(shape, ops, number) for number in range(shape.num_hidden_layers)]
        self.model.layers = nn.LayerList(layers)
        self.model.norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps, ops)
        if not shape.tie_word_embeddings:
            self.lm_head = TokenTable(shape)

    @property
    def head(self) -> TokenTable:
        return self.model.embed_tokens if self.shape.tie_word_embeddings else self.lm_head

    def blocks(self) -> list[nn.Layer]:
        return list(dict.fromkeys([self.model.embed_tokens, *self.model.layers, self.head]))

    def hidden_states(self, inputs: ModelInput) -> Tensor:
        cos, sin = self.rotary.at(inputs.positions)
        rotate = self.ops.rope(cos, sin, interleaved=self.shape.rope.rope_interleaved)
        context = Context(rotate, inputs.attend, self.recomputes and self.training)
        hidden = self.model.embed_tokens(functional.embedding, inputs.ids)
        for number, layer in enumerate(self.model.layers, 1):
            # No later layer looks at the last one's other positions.
            wanted = inputs.scored if number == self.shape.num_hidden_layers else None
            hidden = layer(hidden, context, wanted)
        return self.model.norm(hidden)

    def depths(self) -> dict[str, float]:
        """As ERNIEKit counts: the embeddings beside the first layer, and the rest at the top."""
        top = self.shape.num_hidden_layers + 2
        stack = [(0, self.model.embed_tokens), *enumerate(self.model.layers)]
        levels = {p.name: level for level, layer in stack for p in layer.parameters()}
        return {path: levels.get(p.name, top) / top for path, p in self.named_parameters()}

    def lora_targets(self) -> list[str]:
        return [path for path, layer in self.named_sublayers() if isinstance(layer, nn.Linear)]
