"""Linear layers, RMSNorm, SwiGLU, RoPE and the LM head on oneDNN, with their backward passes.

The operands of a matmul are rounded to the compute dtype. Everything else is float32.

Two notes travel on activations as Python attributes, because the operation that reads them gets
nothing but the tensor. Only `shared_operand`, `set_recompute` and `_get_recompute` touch them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops.attention import only_needed
from erniekit.ops.cpu import onednn
from erniekit.ops.cpu.arrays import FLOAT32, Array, as_array, as_tensor, dithered, empty_tensor
from erniekit.ops.cpu.onednn import cast, elementwise_multiply, multiply
from erniekit.ops.reference import Rotate

#: The head keeps this many chunks' probabilities (400 MB) for the backward pass, and recomputes
#: the rest.
KEPT_CHUNKS = 3


def shared_operand(hidden: Tensor, dtype: np.dtype[Any]) -> Array:
    """Return an input in `dtype`, rounded once for all the linear layers that take it."""
    if dtype == FLOAT32:
        return as_array(hidden)
    if vars(hidden).get("rounded_at") != hidden.inplace_version:
        hidden.rounded, hidden.rounded_at = operand(hidden, dtype), hidden.inplace_version
    return hidden.rounded


def set_recompute(result: Tensor, compute: Callable[..., Tensor], *sources: Tensor) -> None:
    """Note that `compute(*sources)` makes `result` again, from tensors that are saved anyway.

    A linear layer then saves the sources for its backward pass, in place of its input.
    """
    result.recompute = compute, tuple(source.contiguous() for source in sources)


def _get_recompute(hidden: Tensor) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]] | None:
    """Return the note of `set_recompute`, unless the tensor has changed in place."""
    return None if hidden.inplace_version else vars(hidden).get("recompute")


def operand(tensor: Tensor, dtype: np.dtype[Any]) -> Array:
    """Return an activation in `dtype`, rounded to the nearest value."""
    return cast(as_array(tensor), dtype)


def weight_operand(weight: Tensor, dtype: np.dtype[Any]) -> Array:
    """Return a weight in `dtype`, dithered if that has less precision."""
    values = as_array(weight)
    return dithered(values) if values.itemsize > dtype.itemsize else cast(values, dtype)


def matmul(left: Array, right: Array, bias: Tensor | None = None) -> Tensor:
    result, values = empty_tensor((len(left), right.shape[1]))
    if bias is not None:
        values[:] = as_array(bias)
    multiply(left, right, values, adds=bias is not None)
    return result


class Linear(PyLayer):
    """A linear layer's matmul. Under a frozen weight, nothing of the input is saved."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: np.dtype[Any]
    ) -> Tensor:
        inputs = shared_operand(hidden, dtype)
        ctx.needs_grad = [not t.stop_gradient for t in (hidden, weight, bias) if t is not None]
        ctx.recompute, sources = _get_recompute(hidden) or (lambda x: x, (as_tensor(inputs),))
        ctx.weight, ctx.dtype = weight, dtype
        if not weight.stop_gradient:
            ctx.save_for_backward(*sources)
        return matmul(inputs, weight_operand(weight, dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dtype = ctx.dtype
        grad = operand(gradient, dtype)
        grads = (
            lambda: matmul(grad, weight_operand(ctx.weight, dtype).T),
            lambda: matmul(operand(ctx.recompute(*ctx.saved_tensor()), dtype).T, grad),
            lambda: gradient.sum(0),
        )
        return tuple(
            make_grad() if is_needed else None
            for make_grad, is_needed in zip(grads, ctx.needs_grad)
        )


def mean_squares(hidden: Tensor) -> Array:
    rows = as_array(hidden)
    return np.einsum("ij,ij->i", rows, rows) / np.float32(rows.shape[1])


def rms_norm(hidden: Tensor, *, weight: Tensor, squares: Array, epsilon: float) -> Tensor:
    result, values = empty_tensor(hidden.shape)
    onednn.bind_rms_norm(as_array(hidden), squares, as_array(weight), epsilon, values)()
    return result


class RMSNorm(PyLayer):
    """RMSNorm, given the rows' mean squares. It saves only its input."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, squares: Array, epsilon: float) -> Tensor:
        ctx.save_for_backward(hidden.contiguous())
        ctx.arguments = weight, squares, epsilon
        ctx.needs_grad = not hidden.stop_gradient, not weight.stop_gradient
        return rms_norm(hidden, weight=weight, squares=squares, epsilon=epsilon)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, grad = as_array(*ctx.saved_tensor()), as_array(gradient)
        weight, squares, epsilon = ctx.arguments
        results, values = zip(empty_tensor(rows.shape), empty_tensor(weight.shape))
        onednn.rms_norm_backward(rows, squares, as_array(weight), epsilon, grad, *values)
        return only_needed(results, ctx.needs_grad)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    result, values = empty_tensor(gate.shape)
    onednn.bind_swiglu(as_array(gate), as_array(up), values)()
    return result


class SwiGLU(PyLayer):
    """`silu(gate) * up`. It saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate.contiguous(), up.contiguous())
        ctx.needs_grad = not gate.stop_gradient, not up.stop_gradient
        return swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensor()
        gate_grad, values = empty_tensor(gate.shape)
        elementwise_multiply(as_array(gradient), as_array(up), values)
        onednn.silu_backward(as_array(gate), values, values)
        return only_needed((gate_grad, swiglu(gate, gradient)), ctx.needs_grad)


def build_rope(
    cos: Tensor, sin: Tensor, interleaved: bool, rotate_rows: Callable[[Tensor, Any], Tensor]
) -> Rotate:
    """Build RoPE from a kernel that takes [positions x heads, dim] and (cos, sin, swap)."""
    dim = cos.shape[1]

    @cache
    def tables(heads: int) -> tuple[Tensor, ...]:
        # A row for each head, since broadcasting one in every layer is slower.
        rows = (table.tile([1, heads]).reshape([-1, dim]) for table in (cos, sin))
        return *rows, swap_matrix(dim, interleaved)

    def rotate(heads: Tensor) -> Tensor:
        return rotate_rows(heads.reshape([-1, dim]), tables(heads.shape[1])).reshape(heads.shape)

    return lambda query, key: (rotate(query), rotate(key))


@cache
def swap_matrix(dim: int, interleaved: bool) -> Tensor:
    """Return the matrix that takes each of RoPE's pairs (a, b) to (-b, a)."""
    channels = np.arange(dim)
    first, second = channels.reshape(-1, 2).T if interleaved else channels.reshape(2, -1)
    swap = np.zeros((dim, dim), np.float32)
    swap[second, first], swap[first, second] = -1, 1
    return paddle.to_tensor(swap)


class RoPE(PyLayer):
    """RoPE on rows of single heads. The backward pass rotates the other way."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, tables: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        ctx.tables = tables
        return _rotated(heads, tables, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _rotated(gradient, ctx.tables, -1)


def _rotated(heads: Tensor, tables: tuple[Tensor, ...], direction: int) -> Tensor:
    rows, cos, sin, swap = map(as_array, (heads, *tables))
    result, values = empty_tensor(rows.shape)
    multiply(rows, swap, values, scale=direction)
    elementwise_multiply(values, sin, values)
    elementwise_multiply(rows, cos, values, adds=True)
    return result


class HeadJob(NamedTuple):
    """The labels to score, the chunks to take them in, and the matmuls' dtype."""

    labels: Array
    chunks: list[slice]
    dtype: np.dtype[Any]
    has_backward: bool = False


def label_results(hidden: Tensor, head: Tensor, job: HeadJob) -> Tensor:
    """Compute `Ops.label_results`."""
    states, table = operand(hidden, job.dtype), weight_operand(head, job.dtype)
    result, values = empty_tensor((2, len(states)))
    for rows in job.chunks:
        _, *values[:, rows] = _score_chunk(states[rows], table, job.labels[rows])
    return result


class LabelLogprobs(PyLayer):
    """The LM head and the labels' logprobs, in chunks, so that all logits never exist at once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, job: HeadJob) -> Tensor:
        ctx.save_for_backward(hidden.contiguous())
        ctx.weight, ctx.job, ctx.kept = weight, job, {}
        ctx.needs_grad = not hidden.stop_gradient, not weight.stop_gradient
        states, table = operand(hidden, job.dtype), weight_operand(weight, job.dtype)
        result, logprobs = empty_tensor([len(states)])
        for number, rows in enumerate(job.chunks):
            logit_grads, logprobs[rows], _ = _score_chunk(states[rows], table, job.labels[rows])
            if job.has_backward and number < KEPT_CHUNKS:
                ctx.kept[number] = cast(logit_grads, job.dtype)
            del logit_grads
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [hidden] = ctx.saved_tensor()
        labels, chunks, dtype, _ = ctx.job
        table, trains_weight = weight_operand(ctx.weight, dtype), ctx.needs_grad[1]
        # The gradient scales the small side of each matmul, not the logits.
        scales = -as_array(gradient)[:, None]
        scaled = cast(as_array(hidden) * scales, dtype)
        hidden_grad, by_row = empty_tensor(hidden.shape)
        weight_grad, by_token = empty_tensor(table.shape) if trains_weight else (None, table)
        for number, rows in enumerate(chunks):
            logit_grads = ctx.kept.pop(number, None)
            if logit_grads is None:
                states = cast(as_array(hidden)[rows], dtype)
                logit_grads = cast(_score_chunk(states, table, labels[rows])[0], dtype)
            multiply(logit_grads, table, by_row[rows])
            if trains_weight:
                multiply(logit_grads.T, scaled[rows], by_token, adds=number > 0)
        by_row *= scales
        return hidden_grad if ctx.needs_grad[0] else None, weight_grad


def _score_chunk(states: Array, table: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Return the probabilities less 1 at each label, the logprobs, and which labels are top-1."""
    values = as_array(matmul(states, table.T))
    rows = np.arange(len(labels))
    likeliest = values.argmax(1)
    with np.errstate(all="ignore"):  # A run that diverges says so itself.
        gaps = values[rows, labels] - values[rows, likeliest]
        onednn.bind_softmax(values, values)()
        # A label's own probability may have been too small for float32.
        logprobs = gaps + np.log(values[rows, likeliest])
    values[rows, labels] -= 1
    return values, logprobs, gaps == 0
