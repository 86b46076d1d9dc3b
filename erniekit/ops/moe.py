"""A layer's routed experts, each on its own tokens alone, with a backward pass of our own.

Of each pair, only the gate's and the up projection's results are kept. Weights are stacked, so an
idle expert has a gradient of zeros, and all ranks make the same gradients in the same order.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops.quantization import QuantizedWeight
from erniekit.ops.token_dispatch import ExpertSpan, TokenDispatch, rows_of

if TYPE_CHECKING:
    from erniekit.ops.reference import Ops


class Projection(NamedTuple):
    #: [experts, out, in], and then LoRA's [experts, rank, in] and [experts, out, rank] if it is on.
    stacks: tuple[Tensor, ...]
    lora_scale: float = 1.0
    #: [tokens, in]: dropout's factors on the adapter's input. A token's experts share them.
    kept: Tensor | None = None
    #: The first stack's values, where that is quantised and has only its shape.
    packed: QuantizedWeight | None = None


def mixed(
    ops: "Ops",
    hidden: Tensor,
    shares: Tensor,
    routes: TokenDispatch,
    first: Projection,
    last: Projection,
) -> Tensor:
    """For each token, the sum of its experts' results times their `shares`, [tokens, chosen].

    `first` gives the gate's values and then the up projection's.
    """
    with paddle.amp.auto_cast(False):
        shares = paddle.gather(shares.reshape([-1, 1]), routes.order).astype(hidden.dtype)
        job = _Job(ops, routes, first, last, paddle.is_grad_enabled())
        return _Experts.apply(job, hidden, shares, *first.stacks, *last.stacks)


class _Job(NamedTuple):
    ops: "Ops"
    routes: TokenDispatch
    first: Projection
    last: Projection
    has_backward: bool


class _Experts(PyLayer):
    @staticmethod
    def forward(context: Any, job: _Job, hidden: Tensor, shares: Tensor, *_: Tensor) -> Tensor:
        first, last = _Pass(job.ops, job.first), _Pass(job.ops, job.last)
        # In one piece. What the CPU's threads allocate serves no other thread afterwards.
        size = [shares.shape[0], job.first.stacks[0].shape[1]]
        kept = paddle.empty(size, hidden.dtype) if job.has_backward else None

        def compute(span: ExpertSpan, tokens: Tensor) -> Tensor:
            both = first.forward(span, tokens, paddle.gather(hidden, tokens))
            if kept is not None:
                span.of(kept).copy_(both, False)
            return last.forward(span, tokens, job.ops.swiglu(*_halves(both)) * span.of(shares))

        result = job.ops.sum_by_token(job.routes, compute)
        context.job, context.wanted = job, (not hidden.stop_gradient, not shares.stop_gradient)
        if kept is not None:
            context.save_for_backward(hidden, shares, kept)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        job, (hidden, shares, kept) = context.job, context.saved_tensor()
        first, last, for_shares = _Pass(job.ops, job.first), _Pass(job.ops, job.last), {}

        def compute(span: ExpertSpan, tokens: Tensor) -> Tensor:
            (gate, up), share = _halves(span.of(kept)), span.of(shares)
            slopes = job.ops.swiglu_slopes(gate, up)
            inner = slopes[1] * up
            above = paddle.gather(gradient, tokens)
            for_inner = last.backward(span, tokens, lambda: inner * share, above)
            for_shares[span.start] = (for_inner * inner).sum(1, keepdim=True)
            for_inner = for_inner * share
            halves = [for_inner * slope for slope in slopes]
            return first.backward(
                span, tokens, lambda: paddle.gather(hidden, tokens), paddle.concat(halves, 1)
            )

        with paddle.amp.auto_cast(False):
            for_hidden = job.ops.sum_by_token(job.routes, compute)
            own = for_hidden, _joined(for_shares)
            wanted = (one if is_wanted else None for one, is_wanted in zip(own, context.wanted))
            return *wanted, *first.gradients(), *last.gradients()


class _Pass:
    """One projection, one way. Several threads may give it spans at once."""

    def __init__(self, ops: "Ops", projection: Projection) -> None:
        self._ops, (self._stacks, self._scale, self._kept, packed) = ops, projection
        self._tables: list[Any] = [packed] if packed else []
        for stack in self._stacks[len(self._tables) :]:
            self._tables.append(stack.detach().reshape([-1, stack.shape[2]]))
        self._gradients: list[dict[int, Tensor]] = [{} for _ in self._stacks]

    def forward(self, span: ExpertSpan, tokens: Tensor, inputs: Tensor) -> Tensor:
        result = self._times(0, span, inputs)
        if not self._stacks[1:]:
            return result
        narrow = self._times(1, span, self._dropped(tokens, inputs)) * self._scale
        return result + self._times(2, span, narrow)

    def backward(
        self, span: ExpertSpan, tokens: Tensor, inputs: Callable[[], Tensor], above: Tensor
    ) -> Tensor:
        """The inputs' gradient. They are made again only if something here is trained."""
        inputs = cache(inputs)
        for_inputs = self._back(0, span, inputs, above)
        if not self._stacks[1:]:
            return for_inputs
        dropped = self._dropped(tokens, inputs())
        for_narrow = self._back(2, span, lambda: self._times(1, span, dropped) * self._scale, above)
        for_dropped = self._back(1, span, lambda: dropped, for_narrow * self._scale)
        return for_inputs + self._dropped(tokens, for_dropped)

    def gradients(self) -> list[Tensor | None]:
        return [
            None if stack.stop_gradient else _stacked(stack, own)
            for stack, own in zip(self._stacks, self._gradients)
        ]

    def _times(self, number: int, span: ExpertSpan, rows: Tensor, *, back: bool = False) -> Tensor:
        table, height, results = self._tables[number], self._stacks[number].shape[1], {}
        for expert, own in span.parts(rows):
            if isinstance(table, QuantizedWeight):
                matrix = table.expanded(rows.dtype, expert * height, height)
            else:
                matrix = self._ops.cast(rows_of(table, expert * height, height), rows.dtype)
            results[expert] = self._ops.product(own, matrix, transpose_y=not back)
        return _joined(results)

    def _back(
        self, number: int, span: ExpertSpan, inputs: Callable[[], Tensor], above: Tensor
    ) -> Tensor:
        if not self._stacks[number].stop_gradient:
            for (expert, left), (_, right) in zip(span.parts(above), span.parts(inputs())):
                self._gradients[number][expert] = self._ops.product(left, right, transpose_x=True)
        return self._times(number, span, above, back=True)

    def _dropped(self, tokens: Tensor, rows: Tensor) -> Tensor:
        if self._kept is None:
            return rows
        return rows * paddle.gather(self._kept, tokens).astype(rows.dtype)


def _joined(parts: dict[int, Tensor]) -> Tensor:
    in_order = [parts[key] for key in sorted(parts)]
    return paddle.concat(in_order) if in_order[1:] else in_order[0]


def _halves(rows: Tensor) -> list[Tensor]:
    return rows.split([rows.shape[1] // 2] * 2, 1)


def _stacked(stack: Tensor, by_expert: dict[int, Tensor]) -> Tensor:
    idle = paddle.zeros_like(next(iter(by_expert.values())))
    joined = paddle.concat([by_expert.pop(expert, idle) for expert in range(stack.shape[0])])
    return joined.reshape(stack.shape).astype(stack.dtype)
