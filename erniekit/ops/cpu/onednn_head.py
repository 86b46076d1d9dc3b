"""The output head on trained positions, in chunks, so that all logits never exist at once."""

from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops.cpu import head as plain
from erniekit.ops.cpu.arrays import Array, array_of, blank
from erniekit.ops.cpu.onednn import cast, multiply, to_softmax
from erniekit.ops.cpu.onednn_linear import operand, product, weight_operand


class Job(NamedTuple):
    labels: Array
    chunks: list[slice]
    dtype: np.dtype[Any]
    has_backward: bool = False


def results(hidden: Tensor, head: Tensor, job: Job) -> Tensor:
    """As `Ops.label_results`."""
    states, table = operand(hidden, job.dtype), weight_operand(head, job.dtype)
    result, values = blank((2, len(states)))
    for rows in job.chunks:
        _, *values[:, rows] = _judged(states[rows], table, job.labels[rows])
    return result


class Head(PyLayer):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, job: Job) -> Tensor:
        context.save_for_backward(hidden.contiguous())
        context.weight, context.job, context.kept = weight, job, {}
        context.wanted = not hidden.stop_gradient, not weight.stop_gradient
        states, table = operand(hidden, job.dtype), weight_operand(weight, job.dtype)
        result, scores = blank([len(states)])
        for number, rows in enumerate(job.chunks):
            errors, scores[rows], _ = _judged(states[rows], table, job.labels[rows])
            if job.has_backward and number < plain.KEPT_CHUNKS:
                context.kept[number] = cast(errors, job.dtype)
            del errors
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [hidden], (labels, chunks, dtype, _) = context.saved_tensor(), context.job
        table, trains_weight = weight_operand(context.weight, dtype), context.wanted[1]
        # The gradient scales the narrow side of each product, not the logits.
        scales = -array_of(gradient)[:, None]
        scaled = cast(array_of(hidden) * scales, dtype)
        for_hidden, by_row = blank(hidden.shape)
        for_weight, by_token = blank(table.shape) if trains_weight else (None, table)
        for number, rows in enumerate(chunks):
            errors = context.kept.pop(number, None)
            if errors is None:
                states = cast(array_of(hidden)[rows], dtype)
                errors = cast(_judged(states, table, labels[rows])[0], dtype)
            multiply(errors, table, by_row[rows])
            if trains_weight:
                multiply(errors.T, scaled[rows], by_token, adds=number > 0)
        by_row *= scales
        return for_hidden if context.wanted[0] else None, for_weight


def _judged(states: Array, table: Array, labels: Array) -> tuple[Array, Array, Array]:
    """The probabilities less 1 at each label; the labels' scores; and which are likeliest."""
    values, rows = array_of(product(states, table.T)), np.arange(len(labels))
    likeliest = values.argmax(1)
    with np.errstate(all="ignore"):  # A run that diverges says so itself.
        gaps = values[rows, labels] - values[rows, likeliest]
        to_softmax(values, values)()
        # A label's own probability may have been too small for float32.
        scores = gaps + np.log(values[rows, likeliest])
    values[rows, labels] -= 1
    return values, scores, gaps == 0
