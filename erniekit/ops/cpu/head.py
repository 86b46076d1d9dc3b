"""The output head on trained positions, in chunks, so that all logits never exist at once."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.nn import functional

#: This many chunks' probabilities (400 MB) are kept for the backward pass, and the rest remade.
KEPT_CHUNKS = 3


def judged(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All probabilities, the labels' log-probabilities, and how far each is below the likeliest."""
    probabilities = functional.softmax(logits)
    # Paddle's CPU softmax clips at 64 below the largest logit, so a label's own probability can be
    # wrong. The likeliest token's is exact, and gives the normaliser.
    largest, own = logits.max(1, keepdim=True), logits.index_sample(labels)
    normaliser = largest - probabilities.max(1, keepdim=True).log()
    return probabilities, own - normaliser, largest - own


class Head(PyLayer):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, chunks: list[tuple[slice, Tensor]], kept: int
    ) -> Tensor:
        context.save_for_backward(hidden, weight)
        context.chunks, context.kept, context.trains_weight = chunks, {}, not weight.stop_gradient
        results = []
        for number, (rows, labels) in enumerate(chunks):
            probabilities, result, _ = judged(
                paddle.matmul(hidden[rows], weight, transpose_y=True), labels
            )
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
