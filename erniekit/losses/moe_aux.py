"""The auxiliary losses of MoE routers, as ERNIEKit defines them, and the experts' load."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.config import FinetuningArguments
from erniekit.data.batching.loader import PlannedBatch
from erniekit.distributed import ParallelDims
from erniekit.models.config import ModelConfig, MoEConfig, MoEModelConfig
from erniekit.models.inputs import HostInput, RouterScores, RouterStats

# WAS-MODULE-DOC What a model's layers add to a step's gradient, besides the loss. Dense ones add
# nothing.


Passes = Iterable[tuple[PlannedBatch, HostInput]]
#: Runs the layers on a batch as training will, but without gradients.
Rehearse = Callable[[PlannedBatch, HostInput, RouterStats], None]


class AuxLoss:
    """Of one step. Every rank calls its methods together, in this order."""

    def surveyed(self, passes: Passes, rehearse: Rehearse) -> Passes:
        """The step's batches again, after any look at them that has to come first."""
        return passes

    def watch(self, prepared: HostInput) -> RouterStats | None:
        """Before each forward pass."""
        return None

    def settle(self, scale: float) -> None:
        """Before each backward pass. `scale` is the factor on the loss."""

    def metrics(self) -> dict[str, float]:
        return {}


# WAS-MODULE-DOC The routers' own losses, as ERNIEKit defines them, and the experts' load.
#
# ERNIEKit takes them over each batch. Here they are over the whole step, and a position counts once
# for each sequence that shares it. So packing, sharing, accumulation and ranks do not change them.


#: ERNIEKit's default.
_BALANCE_LAMBDA = 1e-5


class Lambdas(NamedTuple):
    balance: float
    z: float
    orthogonal: float


def build_aux_loss(
    shape: ModelConfig, run: FinetuningArguments, dims: ParallelDims, *, trains_routers: bool
) -> Callable[[], AuxLoss]:
    """What makes them for each step."""
    if not (isinstance(shape, MoEModelConfig) and shape.experts.layers):
        return AuxLoss
    balance = run.moe_aux_loss_lambda
    if balance is None:  # It can cost a forward pass, which is too much for a frozen router.
        balance = _BALANCE_LAMBDA * trains_routers
    lambdas = Lambdas(balance, run.moe_z_loss_lambda, run.moe_orthogonal_loss_lambda)
    return partial(RouterLosses, shape.experts, lambdas, dims)


class RouterLosses(AuxLoss):
    def __init__(self, experts: MoEConfig, lambdas: Lambdas, dims: ParallelDims) -> None:
        self._experts, self._lambdas, self._dims = experts, lambdas, dims
        self._watches: list[_Watch] = []
        #: On this rank: the step's positions, and how often each expert is among the likeliest in
        #: the batches after the first.
        self._positions, self._later = 0, np.zeros((len(experts.layers), experts.count))
        self._slopes: Tensor | None = None

    def surveyed(self, passes: Passes, rehearse: Rehearse) -> Passes:
        """The first backward pass needs the counts of the batches that are yet to come."""
        if not any(self._lambdas):
            return passes
        passes = list(passes)
        self._positions = sum(int(prepared.flat.multiplicities().sum()) for _, prepared in passes)
        for batch, prepared in passes[1:] if self._lambdas.balance else ():
            rehearse(batch, prepared, watch := _Watch(prepared, self._experts, Lambdas(0, 0, 0)))
            self._later += watch.likeliest
        return passes

    def watch(self, prepared: HostInput) -> "_Watch":
        self._watches.append(_Watch(prepared, self._experts, self._lambdas))
        return self._watches[-1]

    def settle(self, scale: float) -> None:
        if any(self._lambdas) and self._slopes is None:
            own = np.append(self._later + self._watches[0].likeliest, self._positions)
            *counts, positions = _pooled(paddle.to_tensor(own.astype(np.float32)), self._dims)
            factors = self._factors(np.reshape(counts, self._later.shape), positions)
            lambdas = [*[self._lambdas.balance] * self._experts.count, *self._lambdas[1:]]
            self._slopes = paddle.to_tensor((factors * lambdas * scale).astype(np.float32))
        self._watches[-1].slopes = self._slopes

    def metrics(self) -> dict[str, float]:
        terms = sum(paddle.stack(list(watch.terms.values())) for watch in self._watches)
        counts = np.sum([np.hstack([own.chosen, own.likeliest]) for own in self._watches], 0)
        on_device = paddle.to_tensor(counts.astype(np.float32))
        pooled, count = (
            _pooled(paddle.concat([on_device, terms], 1), self._dims),
            self._experts.count,
        )
        chosen, likeliest, sums = np.split(pooled, [count, 2 * count], axis=1)
        losses = (self._factors(likeliest, chosen[0].sum() / self._experts.chosen) * sums).sum(0)
        load = chosen / chosen.mean()
        figures = {
            "moe_aux_loss": losses[:count].sum(),
            **({"moe_z_loss": losses[-2]} if self._lambdas.z else {}),
            **({"moe_orthogonal_loss": losses[-1]} if self._lambdas.orthogonal else {}),
            "expert_load_max": load.max(),
            "expert_load_spread": load.std(),
            "idle_experts": (chosen == 0).mean(),
        }
        return {name: float(value) for name, value in figures.items()}

    def _factors(self, likeliest: NDArray[Any], positions: float) -> NDArray[Any]:
        """What makes each loss of a watch's terms."""
        frequencies = likeliest * (self._experts.count / positions)
        return np.hstack([frequencies, np.ones((len(likeliest), 2))]) / positions


class _Watch:
    """Each of its figures is a sum over a batch's positions, weighted by their multiplicities."""

    def __init__(self, prepared: HostInput, experts: MoEConfig, lambdas: Lambdas) -> None:
        self._multiplicities, self._lambdas = prepared.flat.multiplicities(), lambdas
        self._weights = paddle.to_tensor(self._multiplicities.astype(np.float32)[None])
        #: [layers, experts]
        self.chosen, self.likeliest = np.zeros((2, len(experts.layers), experts.count))
        #: By layer: each expert's probability, and then the z loss and the orthogonal loss.
        self.terms: dict[int, Tensor] = {}
        #: [layers, terms]: the step's gradient by each. It is known before the backward pass.
        self.slopes: Any = None

    def count(self, layer: int, chosen: NDArray[Any], likeliest: NDArray[Any]) -> None:
        weights = self._multiplicities.repeat(chosen.shape[1])
        for table, picks in ((self.chosen, chosen), (self.likeliest, likeliest)):
            table[layer] = np.bincount(picks.ravel(), weights, table.shape[1])

    def measure(self, layer: int, scores: RouterScores) -> Tensor:
        has_gradient = any(self._lambdas) and not scores.probabilities.stop_gradient
        weight, logits, probabilities = scores if has_gradient else (s.detach() for s in scores)
        z = orthogonal = paddle.zeros([1, 1])
        if self._lambdas.z:
            z = self._weights @ logits.logsumexp(1, keepdim=True).square()
        if self._lambdas.orthogonal:
            orthogonal = _overlap(weight).reshape([1, 1]) * float(self._multiplicities.sum())
        terms = paddle.concat([self._weights @ probabilities, z, orthogonal], 1).flatten()
        self.terms[layer] = terms.detach()
        if not has_gradient:
            return scores.probabilities
        return _Carrying.apply(probabilities, terms, lambda: self.slopes[layer])


class _Carrying(PyLayer):
    """Passes `values` on, and gives `terms` their gradient as that of `values` comes back.

    As a second output of the model, the terms would start each layer's backward pass before its
    turn: before sharding has gathered its weights, and with all layers recomputed at once.
    """

    @staticmethod
    def forward(
        context: Any, values: Tensor, terms: Tensor, slopes: Callable[[], Tensor]
    ) -> Tensor:
        context.slopes = slopes
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, context.slopes()


def _overlap(weight: Tensor) -> Tensor:
    """The mean square by which the cosines between the experts' vectors miss the identity."""
    units = weight * paddle.rsqrt(weight.square().sum(1, keepdim=True) + 1e-24)
    identity = paddle.to_tensor(np.eye(weight.shape[0], dtype=np.float32))
    return (paddle.matmul(units, units, transpose_y=True) - identity).square().mean()


def _pooled(own: Tensor, dims: ParallelDims) -> NDArray[np.float64]:
    if dims.dp_size > 1:
        paddle.distributed.all_reduce(own)
    return own.numpy().astype(np.float64)
