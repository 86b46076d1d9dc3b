"""The output head on trained positions, in chunks, so that all logits never exist at once."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional

from erniekit.ops.cpu.kernels import is_tuned

CHUNK_LOGITS = 1 << 25
#: The CPU keeps this many probabilities for the backward pass (400 MB), and recomputes the rest.
KEPT_LOGITS = 3 << 25


def label_log_probabilities(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """[positions, hidden] and [vocabulary, hidden] to each label's log-probability."""
    rows = max(1, CHUNK_LOGITS // weight.shape[0])
    chunks = [slice(start, start + rows) for start in range(0, len(labels), rows)]
    labels = labels.unsqueeze(1)
    if is_tuned(hidden):
        kept = KEPT_LOGITS // CHUNK_LOGITS if paddle.is_grad_enabled() else 0
        return _Head.apply(hidden, weight, [(chunk, labels[chunk]) for chunk in chunks], kept)

    def part(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        logits = paddle.matmul(hidden, weight, transpose_y=True).astype("float32")
        with paddle.amp.auto_cast(False):
            return -functional.cross_entropy(logits, labels, reduction="none").flatten()

    def recomputed(*inputs: Tensor) -> Tensor:
        return recompute(part, *inputs, use_reentrant=False, preserve_rng_state=False)

    run = recomputed if paddle.is_grad_enabled() else part
    return paddle.concat([run(hidden[chunk], weight, labels[chunk]) for chunk in chunks])


def _softmax_and_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = paddle.matmul(hidden, weight, transpose_y=True)
    probabilities = functional.softmax(logits)
    # Paddle's CPU softmax clips at 64 below the largest logit, so a label's own probability can be
    # wrong. The likeliest token's is exact, and gives the normaliser.
    normaliser = logits.max(1, keepdim=True) - probabilities.max(1, keepdim=True).log()
    return probabilities, logits.index_sample(labels) - normaliser


class _Head(PyLayer):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, chunks: list[tuple[slice, Tensor]], kept: int
    ) -> Tensor:
        context.save_for_backward(hidden, weight)
        context.chunks, context.kept, context.trains_weight = chunks, {}, not weight.stop_gradient
        results = []
        for number, (rows, labels) in enumerate(chunks):
            probabilities, result = _softmax_and_loss(hidden[rows], weight, labels)
            results.append(result)
            if number < kept:
                context.kept[number] = probabilities
        return paddle.concat(results).flatten()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = context.saved_tensor()
        for_hidden, for_weight = [], None
        for number, (rows, labels) in enumerate(context.chunks):
            error = context.kept.pop(number, None)
            if error is None:
                error = functional.softmax(paddle.matmul(hidden[rows], weight, transpose_y=True))
            # With its default broadcast, this would copy all the probabilities.
            error.put_along_axis_(labels, error.index_sample(labels) - 1, 1, broadcast=False)
            # The gradient scales the narrow side of each product, not the logits.
            scale = -gradient[rows].unsqueeze(1)
            for_hidden.append(paddle.matmul(error, weight) * scale)
            if context.trains_weight:
                part = paddle.matmul(error, hidden[rows] * scale, transpose_x=True)
                for_weight = part if for_weight is None else for_weight.add_(part)
        return paddle.concat(for_hidden), for_weight
