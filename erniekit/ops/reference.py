"""The reference operations in plain Paddle, which every device has. Back ends extend them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import paddle
from paddle import Tensor, _C_ops
from paddle.distributed.fleet.utils import log_util, recompute
from paddle.nn import functional

from erniekit.ops.attention import (
    Attend,
    Attention,
    AttentionLayout,
    BidirectionalAttention,
    attend_by_group,
    by_head,
    mask_of,
)
from erniekit.ops.moe import Projection, mixed
from erniekit.ops.token_dispatch import ExpertSpan, TokenDispatch
from erniekit.utils.process import unlogged

# WAS-MODULE-DOC Computing something again in the backward pass, in place of keeping what it made
# on the way.


def gradient_checkpoint(
    compute: Callable[..., Tensor], *inputs: Any, is_random: bool = True
) -> Tensor:
    # Paddle warns in each pass whose input has no gradient, as a first layer's under LoRA.
    with unlogged(log_util.logger.name):
        # Re-entrant recompute gives LoRA no gradient, and breaks a tied head on two ranks.
        return recompute(compute, *inputs, use_reentrant=False, preserve_rng_state=is_random)


# WAS-MODULE-DOC The reference operations: plain Paddle, which every device has. Other sets
# subclass these.


if TYPE_CHECKING:
    from erniekit.ops.cpu.onednn_tape import DecodeGraph

#: The head makes this many logits at a time, so that all of them never exist at once.
CHUNK_LOGITS = 1 << 25

#: Takes queries and keys, [positions, heads, dim], and returns them rotated.
Rotate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Ops:
    """No operation may choose its way by the batch.

    Stages 2 and 3 send each gradient as it is made, so all ranks must make them in one order.
    """

    #: Operation -> how this set does it, for reports.
    ways: Mapping[str, str] = {
        **dict.fromkeys(("rms_norm", "swiglu", "rope"), "reference"),
        "attention": "dense",
        "tower_attention": "blocks",
        "experts": "reference",
        "label_scores": "reference",
    }
    #: In a chunk of the head, whatever the vocabulary.
    fewest_labels = 1
    #: Whether generation's attention can call MKL and oneDNN on the tensors' own memory.
    reads_cache_in_place = False

    def generating(self) -> AbstractContextManager[None]:
        """For passes that no other has to agree with, which may so choose their way by size."""
        return nullcontext()

    def tape(self, rows: int, width: int, dim: int, *, interleaved: bool) -> "DecodeGraph | None":
        """For dense layers of this width, with heads of `dim`, where the set has tapes."""
        return None

    def keep_head(self, head: Tensor) -> None:
        """Its values never change again, so `logits` may keep another form of them."""

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """[positions, in] times [in, out]."""
        if bias is None:  # Paddle's looks a flag up, which takes as long as a small product.
            return paddle.matmul(hidden, weight)
        return functional.linear(hidden, weight, bias)

    def product(
        self, left: Tensor, right: Tensor, transpose_x: bool = False, transpose_y: bool = False
    ) -> Tensor:
        """Of two matrices, where no gradient is wanted."""
        return paddle.matmul(left, right, transpose_x, transpose_y)

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalise along the last axis."""
        with paddle.amp.auto_cast(False):
            exact = hidden.astype("float32")
            normed = exact * paddle.rsqrt(exact.square().mean(-1, keepdim=True) + epsilon)
        return normed.astype(weight.dtype) * weight

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def swiglu_slopes(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """Its derivatives by each of the two."""
        activated = functional.silu(gate)
        return _C_ops.silu_grad(gate, activated, up), activated

    def rope(self, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Rotate:
        """RoPE for all layers of one batch. `cos` and `sin` are [positions, dim].

        Channels rotate in pairs: neighbours if `interleaved`, and otherwise one from each half.
        """

        @cache
        def tables(dtype: paddle.dtype) -> list[Tensor]:
            return [table.unsqueeze(1).astype(dtype) for table in (cos, sin)]

        def rotate(heads: Tensor) -> Tensor:
            pairs = heads.reshape([-1, 2]) if interleaved else heads
            first, second = pairs.split(2, axis=-1)
            swapped = paddle.concat([-second, first], axis=-1).reshape(heads.shape)
            own_cos, own_sin = tables(heads.dtype)
            return heads * own_cos + swapped * own_sin

        return lambda query, key: (rotate(query), rotate(key))

    def attention(self, layout: AttentionLayout) -> Attention:
        return _DenseAttention(layout)

    def tower_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Within one grid of patches, on [patches, heads, dim]."""
        scaled = query * query.shape[-1] ** -0.5
        return by_head(BidirectionalAttention.apply(by_head(scaled), by_head(key), by_head(value)))

    def gelu(self, hidden: Tensor) -> Tensor:
        """In its form with tanh."""
        return functional.gelu(hidden, approximate=True)

    def side_by_side(
        self,
        compute: Callable[[Any], Tensor],
        jobs: Sequence[Any],
        sizes: Sequence[int],
        *,
        steady: bool,
    ) -> list[Tensor]:
        """For jobs that need no gradient, of `sizes` patches.

        Where `steady`, no bit of a result may depend on what the other jobs are.
        """
        with paddle.no_grad():
            return list(map(compute, jobs))

    def experts(
        self,
        hidden: Tensor,
        shares: Tensor,
        routes: TokenDispatch,
        first: Projection,
        last: Projection,
    ) -> Tensor:
        return mixed(self, hidden, shares, routes, first, last)

    def sum_by_token(
        self, routes: TokenDispatch, compute: Callable[[ExpertSpan, Tensor], Tensor]
    ) -> Tensor:
        """`compute` takes a span and its tokens, and gives a row for each pair.

        Adding them by index would leave their order, and so their rounding, to a card's threads.
        """
        rows = paddle.gather(compute(routes.whole(), routes.tokens), routes.original)
        return rows.reshape([routes.length, routes.per_token, -1]).sum(1)

    def cast(self, weight: Tensor, dtype: paddle.dtype) -> Tensor:
        """For one use, without a gradient."""
        return weight if weight.dtype == dtype else weight.astype(dtype)

    def label_scores(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        """[positions, hidden] and [vocabulary, hidden] to each label's log-probability."""
        run = (
            partial(gradient_checkpoint, _scores, is_random=False)
            if paddle.is_grad_enabled()
            else _scores
        )
        labels = labels.unsqueeze(1)
        chunks = self.chunks(hidden.shape[0], head.shape[0])
        return paddle.concat([run(hidden[rows], head, labels[rows]) for rows in chunks])

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        return paddle.matmul(hidden, head, transpose_y=True)

    def label_results(self, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        """For evaluation, [2, labels]: those scores, and 1 where a label is the likeliest token."""
        chunks = self.chunks(hidden.shape[0], head.shape[0])
        labels = labels.unsqueeze(1)
        logits = (self.logits(hidden[rows], head) for rows in chunks)
        parts = [self._results(own, labels[rows]) for own, rows in zip(logits, chunks)]
        return paddle.stack([paddle.concat(list(part)) for part in zip(*parts)])

    def _results(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits.astype("float32")
        misses = (logits.argmax(1) != labels.flatten()).astype("float32")
        return _log_probabilities(logits, labels), 1 - misses

    def chunks(self, labels: int, vocabulary: int) -> list[slice]:
        rows = self.labels_at_once(vocabulary)
        return [slice(start, start + rows) for start in range(0, labels, rows)]

    @classmethod
    def labels_at_once(cls, vocabulary: int) -> int:
        return max(cls.fewest_labels, CHUNK_LOGITS // vocabulary)


def _scores(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    logits = paddle.matmul(hidden, head, transpose_y=True).astype("float32")
    return _log_probabilities(logits, labels)


def _log_probabilities(logits: Tensor, labels: Tensor) -> Tensor:
    with paddle.amp.auto_cast(False):
        return -functional.cross_entropy(logits, labels, reduction="none").flatten()


class _DenseAttention:
    """The whole square of each pack."""

    def __init__(self, layout: AttentionLayout) -> None:
        self._sizes = layout.sizes
        self.arrays = {"visible_until": layout.visible_until}

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        until = tensors["visible_until"]
        places = paddle.arange(until.shape[0]).split(self._sizes)
        masks = list(map(mask_of, places, places, until.split(self._sizes)))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = (by_head(part).split(self._sizes, axis=1) for part in (key, value))
            packs = map(attend_by_group, query.split(self._sizes), keys, values, masks)
            return paddle.concat(list(packs))

        return attend
