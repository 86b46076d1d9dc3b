"""Linear layers, RMSNorm, SwiGLU, RoPE and the LM head on the CPU, with their backward passes.

The operands of a matmul are rounded to the compute dtype. Everything else is float32.

Two notes travel on activations as Python attributes, because the operation that reads them gets
nothing but the tensor. Only `shared_operand`, `set_recompute` and `_get_recompute` touch them.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops.attention import only_needed
from erniekit.ops.cpu import onednn
from erniekit.ops.cpu.arrays import (
    FLOAT32,
    Array,
    as_array,
    as_tensor,
    empty,
    empty_tensor,
)
from erniekit.ops.cpu.kernels import Kernels

#: A trained head keeps this many chunks' probabilities (400 MB) for the backward pass, and
#: recomputes the rest.
KEPT_CHUNKS = 3


def shared_operand(kernels: Kernels, hidden: Tensor) -> Array:
    """Like `operand`, but rounded once for all the linear layers that take it."""
    if kernels.dtype == FLOAT32:
        return as_array(hidden)
    if vars(hidden).get("rounded_at") != hidden.inplace_version:
        hidden.rounded, hidden.rounded_at = operand(kernels, hidden), hidden.inplace_version
    return hidden.rounded


def set_recompute(result: Tensor, compute: Callable[..., Tensor], *sources: Tensor) -> None:
    """Note that `compute(*sources)` makes `result` again, from tensors that are saved anyway.

    A linear layer then saves the sources for its backward pass, in place of its input.
    """
    result.recompute = compute, tuple(source.contiguous() for source in sources)


def _get_recompute(hidden: Tensor) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]] | None:
    """Return the note of `set_recompute`, unless the tensor has changed in place."""
    return None if hidden.inplace_version else vars(hidden).get("recompute")


def operand(kernels: Kernels, tensor: Tensor) -> Array:
    """Return an activation in the compute dtype, rounded to the nearest value."""
    return kernels.rounded(as_array(tensor))


def weight_operand(kernels: Kernels, weight: Tensor) -> Array:
    """Return a weight for a matmul: dithered if the compute dtype is narrower, else as it is."""
    values = as_array(weight)
    return kernels.dithered(values) if values.itemsize > kernels.dtype.itemsize else values


def matmul(
    kernels: Kernels, left: Array, right: Array, bias: Tensor | None = None, scale: float = 1
) -> Tensor:
    result, values = empty_tensor((len(left), right.shape[1]))
    if bias is not None:
        values[:] = as_array(bias)
    kernels.multiply(left, right, values, scale=scale, adds=bias is not None)
    return result


def add_low_rank(
    kernels: Kernels, result: Tensor, rows: Array, first: Array, second: Array, scale: float
) -> Array:
    """Add `scale * rows @ first @ second` to `result`, and return the scaled first product."""
    low_rank = operand(kernels, matmul(kernels, rows, first, scale=scale))
    kernels.multiply(low_rank, second, as_array(result), adds=True)
    return low_rank


class Linear(PyLayer):
    """A linear layer, with LoRA's A and B or without. If all is frozen, its input is not saved."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        scale: float,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *lora: Tensor,
    ) -> Tensor:
        inputs = shared_operand(kernels, hidden)
        ctx.kernels, ctx.scale, ctx.weights = kernels, scale, (weight, *lora)
        ctx.needs_grad = [
            None if t is None else not t.stop_gradient for t in (hidden, weight, bias, *lora)
        ]
        ctx.recompute, sources = _get_recompute(hidden) or (lambda x: x, (as_tensor(inputs),))
        if not all(matrix.stop_gradient for matrix in ctx.weights):
            ctx.save_for_backward(*sources)
        result = matmul(kernels, inputs, weight_operand(kernels, weight), bias)
        if lora:
            first, second = (weight_operand(kernels, matrix) for matrix in lora)
            ctx.low_rank = add_low_rank(kernels, result, inputs, first, second, scale)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kernels = ctx.kernels
        grad, (weight, *lora) = operand(kernels, gradient), ctx.weights

        @cache
        def inputs() -> Array:
            return operand(kernels, ctx.recompute(*ctx.saved_tensor()))

        @cache
        def low_rank_grad() -> Array:
            second = weight_operand(kernels, lora[1])
            return operand(kernels, matmul(kernels, grad, second.T, scale=ctx.scale))

        def hidden_grad() -> Tensor:
            result = matmul(kernels, grad, weight_operand(kernels, weight).T)
            if lora:
                first = weight_operand(kernels, lora[0])
                kernels.multiply(low_rank_grad(), first.T, as_array(result), adds=True)
            return result

        grads = (
            hidden_grad,
            lambda: matmul(kernels, inputs().T, grad),
            lambda: gradient.sum(0),
            lambda: matmul(kernels, inputs().T, low_rank_grad()),
            lambda: matmul(kernels, ctx.low_rank.T, grad),
        )
        return tuple(
            make_grad() if is_needed else None
            for make_grad, is_needed in zip(grads, ctx.needs_grad)
            if is_needed is not None
        )


def rms_norm(kernels: Kernels, weight: Tensor, epsilon: float, hidden: Tensor) -> Tensor:
    result, values = empty_tensor(hidden.shape)
    kernels.bind_rms_norm(as_array(hidden), as_array(weight), epsilon, values)()
    return result


class RMSNorm(PyLayer):
    """RMSNorm on [rows, width]. It saves only its input."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, hidden: Tensor, weight: Tensor, epsilon: float
    ) -> Tensor:
        ctx.save_for_backward(hidden.contiguous())
        ctx.arguments = kernels, weight, epsilon
        ctx.needs_grad = not hidden.stop_gradient, not weight.stop_gradient
        return rms_norm(kernels, weight, epsilon, hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, grad = as_array(*ctx.saved_tensor()), as_array(gradient)
        kernels, weight, epsilon = ctx.arguments
        results, values = zip(empty_tensor(rows.shape), empty_tensor(weight.shape))
        kernels.rms_norm_backward(rows, as_array(weight), epsilon, grad, *values)
        return only_needed(results, ctx.needs_grad)


def swiglu(kernels: Kernels, gate: Tensor, up: Tensor) -> Tensor:
    result, values = empty_tensor(gate.shape)
    kernels.bind_swiglu(as_array(gate), as_array(up), values)()
    return result


class SwiGLU(PyLayer):
    """`silu(gate) * up`. It saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate.contiguous(), up.contiguous())
        ctx.kernels, ctx.needs_grad = kernels, (not gate.stop_gradient, not up.stop_gradient)
        return swiglu(kernels, gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        results, values = zip(empty_tensor(gradient.shape), empty_tensor(gradient.shape))
        ctx.kernels.swiglu_backward(*map(as_array, (*ctx.saved_tensor(), gradient)), *values)
        return only_needed(results, ctx.needs_grad)


class RoPE(PyLayer):
    """RoPE on [positions, heads, dim]. The backward pass rotates the other way."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, heads: Tensor, angles: Array, interleaved: bool
    ) -> Tensor:
        ctx.rotate = partial(_rotated, kernels, angles, interleaved)
        return ctx.rotate(heads, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.rotate(gradient, -1)


def _rotated(
    kernels: Kernels, angles: Array, interleaved: bool, heads: Tensor, direction: int
) -> Tensor:
    result, values = empty_tensor(heads.shape)
    kernels.bind_rope(
        as_array(heads), angles, values, interleaved=interleaved, direction=direction
    )()
    return result


class HeadJob(NamedTuple):
    """The labels to score, the chunks to take them in, and the kernels to do it with."""

    labels: Array
    chunks: list[slice]
    kernels: Kernels


def label_results(hidden: Tensor, head: Tensor, job: HeadJob) -> Tensor:
    """Compute `Ops.label_results`."""
    states, table = operand(job.kernels, hidden), weight_operand(job.kernels, head)
    result, values = empty_tensor((2, len(states)))
    for rows in job.chunks:
        values[:, rows] = _score_chunk(job.kernels, states[rows], table, job.labels[rows])[1:]
    return result


class FrozenHeadLogprobs(PyLayer):
    """The labels' logprobs under a frozen head, which saves no logits.

    A logprob depends on its own row alone. So the forward pass already makes each row's gradient,
    and the backward pass only scales it.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, job: HeadJob) -> Tensor:
        labels, chunks, kernels = job
        states, table = operand(kernels, hidden), weight_operand(kernels, weight)
        result, logprobs = empty_tensor([len(states)])
        ctx.by_row = empty(hidden.shape)
        for rows in chunks:
            logit_grads, logprobs[rows], _ = _score_chunk(
                kernels, states[rows], table, labels[rows]
            )
            kernels.multiply(kernels.rounded(logit_grads), table, ctx.by_row[rows])
            del logit_grads
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        result, values = empty_tensor(ctx.by_row.shape)
        np.multiply(ctx.by_row, -as_array(gradient)[:, None], values)
        return result, None


class TrainedHeadLogprobs(PyLayer):
    """The LM head and the labels' logprobs, in chunks, so that all logits never exist at once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, job: HeadJob) -> Tensor:
        ctx.save_for_backward(hidden.contiguous())
        ctx.weight, ctx.job, ctx.kept = weight, job, {}
        ctx.needs_grad = not hidden.stop_gradient, True
        labels, chunks, kernels = job
        states, table = operand(kernels, hidden), weight_operand(kernels, weight)
        result, logprobs = empty_tensor([len(states)])
        for number, rows in enumerate(chunks):
            logit_grads, logprobs[rows], _ = _score_chunk(
                kernels, states[rows], table, labels[rows]
            )
            if number < KEPT_CHUNKS:
                ctx.kept[number] = kernels.rounded(logit_grads)
            del logit_grads
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [hidden] = ctx.saved_tensor()
        labels, chunks, kernels = ctx.job
        table = weight_operand(kernels, ctx.weight)
        # The gradient scales the small side of each matmul, not the logits.
        scales = -as_array(gradient)[:, None]
        scaled = kernels.rounded(as_array(hidden) * scales)
        grads, (by_row, by_token) = zip(empty_tensor(hidden.shape), empty_tensor(table.shape))
        for number, rows in enumerate(chunks):
            logit_grads = ctx.kept.pop(number, None)
            if logit_grads is None:
                states = kernels.rounded(as_array(hidden)[rows])
                logit_grads = kernels.rounded(_score_chunk(kernels, states, table, labels[rows])[0])
            kernels.multiply(logit_grads, table, by_row[rows])
            kernels.multiply(logit_grads.T, scaled[rows], by_token, adds=number > 0)
        by_row *= scales
        return only_needed(grads, ctx.needs_grad)


def _score_chunk(
    kernels: Kernels, states: Array, table: Array, labels: Array
) -> tuple[Array, Array, Array]:
    """Return the probabilities less 1 at each label, the logprobs, and which labels are top-1."""
    values = as_array(matmul(kernels, states, table.T))
    rows = np.arange(len(labels))
    likeliest = values.argmax(1)
    with np.errstate(all="ignore"):  # A run that diverges says so itself.
        gaps = values[rows, labels] - values[rows, likeliest]
        onednn.bind_softmax(values, values)()
        # A label's own probability may have been too small for float32.
        logprobs = gaps + np.log(values[rows, likeliest])
    values[rows, labels] -= 1
    return values, logprobs, gaps == 0
