"""Experts on the CPU: one at a time on each thread, so that its rows stay in the cache."""

from collections.abc import Callable

import paddle
from paddle import Tensor

from erniekit.ops.cpu.arrays import dealt, on_threads
from erniekit.ops.token_dispatch import ExpertSpan, TokenDispatch

#: What an expert costs besides its rows, in rows: its weights are widened and packed.
_SETUP_ROWS = 32


def sum_by_token(routes: TokenDispatch, compute: Callable[[ExpertSpan, Tensor], Tensor]) -> Tensor:
    """Each thread adds up its own experts."""
    hands = dealt(routes.by_expert(), lambda span: span.size + _SETUP_ROWS)

    def add_up(hand: list[ExpertSpan]) -> Tensor:
        total = None
        for span in hand:
            rows = compute(span, tokens := span.of(routes.tokens))
            total = paddle.zeros([routes.length, rows.shape[1]]) if total is None else total
            total.index_add_(tokens, 0, rows)
        return total

    first, *rest = on_threads(add_up, hands, len(hands))
    for total in rest:
        first.add_(total)
    return first
