"""The expert layer: a router gives each token to a few experts, and none is dropped."""

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.models.layers import MLP, Context, DecoderLayer, Stack, only, place, unset
from erniekit.models.mixture.shape import MixtureShape
from erniekit.models.routing import Scores, Watch
from erniekit.ops.reference import Ops
from erniekit.ops.routes import Routes


class Names(NamedTuple):
    """Of a family's layers in `transformers`."""

    block: str = "mlp"
    router: str = "gate"


class Router(nn.Layer):
    def __init__(self, shape: MixtureShape) -> None:
        super().__init__()
        dtype = "float32" if shape.experts.has_exact_router else None
        self.weight = self.create_parameter(
            [shape.experts.count, shape.hidden_size], unset(), dtype
        )
        if shape.experts.has_correction:
            self.moe_statics = nn.Layer()
            bias = self.create_parameter([1, shape.experts.count], unset(), "float32")
            self.moe_statics.e_score_correction_bias, bias.stop_gradient = bias, True

    def forward(self, hidden: Tensor) -> Scores:
        weight = self.weight.astype("float32")
        logits = paddle.matmul(hidden.astype("float32"), weight, transpose_y=True)
        return Scores(weight, logits, functional.softmax(logits))


class Mixture(nn.Layer):
    def __init__(self, shape: MixtureShape, ops: Ops, number: int, router: str) -> None:
        super().__init__()
        self._own = own = shape.experts
        self._ops, self._router, self._number = ops, router, own.layers.index(number)
        self.add_sublayer(router, Router(shape))
        place(self, "experts.gate_up_proj", Stack(own.count, shape.hidden_size, 2 * own.width))
        place(self, "experts.down_proj", Stack(own.count, own.width, shape.hidden_size))
        if own.shared_width:
            self.shared_experts = MLP(shape, ops, own.shared_width)

    def forward(self, hidden: Tensor, context: Context, wanted: Tensor | None) -> Tensor:
        """The router sees every position, and the experts only the wanted."""
        watch, known = context.routing.watch, context.routing.routes
        with paddle.amp.auto_cast(False):
            scores = getattr(self, self._router)(hidden)
            if self._number not in known:
                known[self._number] = self._choose(scores.probabilities, watch, wanted)
            routes = known[self._number]
            probabilities = watch.measure(self._number, scores) if watch else scores.probabilities
            shares = self._shares(only(wanted, probabilities), routes)
        hidden = only(wanted, hidden)
        first, last = (stack(hidden.shape[0]) for stack in self.experts.children())
        result = self._ops.experts(hidden, shares, routes, first, last)
        return result + self.shared_experts(hidden) if self._own.shared_width else result

    @paddle.no_grad()
    def _choose(self, probabilities: Tensor, watch: Watch | None, wanted: Tensor | None) -> Routes:
        """The layer's one wait for the device."""
        rankings = [probabilities]
        if self._own.has_correction:
            corrected = (
                probabilities + getattr(self, self._router).moe_statics.e_score_correction_bias
            )
            rankings = [corrected, probabilities] if watch else [corrected]
        vectors = [ranking.topk(self._own.chosen)[1].flatten() for ranking in rankings]
        on_host = paddle.concat(vectors if wanted is None else [*vectors, wanted]).numpy()
        picks, rows = np.split(on_host, [len(vectors) * vectors[0].shape[0]])
        picks = picks.reshape(len(vectors), -1, self._own.chosen)
        if watch:
            watch.count(self._number, picks[0], picks[-1])
        return Routes(picks[0] if wanted is None else picks[0][rows], self._own.count)

    def _shares(self, probabilities: Tensor, routes: Routes) -> Tensor:
        shares = paddle.gather(probabilities.flatten(), routes.places).reshape([routes.length, -1])
        if not self._own.normalises:
            return shares
        return shares / shares.sum(1, keepdim=True).clip(min=self._own.least_sum)


class MixtureLayer(DecoderLayer):
    def __init__(self, shape: MixtureShape, ops: Ops, number: int, names: Names) -> None:
        super().__init__(
            shape, ops, number, {names.block: Mixture(shape, ops, number, names.router)}
        )
        self._block = names.block

    def _feed_forward(
        self, hidden: Tensor, context: Context, wanted: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        normed = self.post_attention_layernorm(hidden)
        return only(wanted, hidden), getattr(self, self._block)(normed, context, wanted)
