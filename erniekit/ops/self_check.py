"""Each operation of a set, with its gradients, against the reference set on the CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from erniekit.device import select_device
from erniekit.ops.attention import Layout
from erniekit.ops.experts import Projection
from erniekit.ops.reference import Ops
from erniekit.ops.routes import Routes

HEADS, KV_HEADS, HEAD_DIM, LENGTH = 4, 2, 64, 256
# A prompt of 40 tokens with two answers, then an unrelated sample: (length, depth, visible until).
_RUNS = ((40, 0, 170), (60, 40, 100), (70, 40, 170), (86, 0, 256))
POSITIONS = np.concatenate([np.arange(length) + depth for length, depth, _ in _RUNS])
VISIBLE_UNTIL = np.concatenate([[end] * length for length, _, end in _RUNS])


def _rope(ops: Ops, query: Tensor, key: Tensor) -> Tensor:
    results: list[Tensor] = []
    for interleaved in (False, True):
        angles = np.outer(POSITIONS, 0.8 ** np.arange(HEAD_DIM // 2)).astype(np.float32)
        angles = angles.repeat(2, axis=1) if interleaved else np.tile(angles, 2)
        cos, sin = paddle.to_tensor(np.cos(angles)), paddle.to_tensor(np.sin(angles))
        results += ops.rope(cos, sin, interleaved=interleaved)(query, key)
    return paddle.concat(results, axis=1)


def _attention(ops: Ops, *parts: Tensor) -> Tensor:
    attention = ops.attention(Layout(VISIBLE_UNTIL, [LENGTH], HEADS, KV_HEADS))
    tensors = {name: paddle.to_tensor(array) for name, array in attention.arrays.items()}
    return attention.on_device(tensors)(0, *parts)


def _experts(ops: Ops, hidden: Tensor, shares: Tensor, *stacks: Tensor) -> Tensor:
    """Each token has two of the first three experts, and the fourth is idle."""
    routes = Routes(np.stack([POSITIONS % 3, (POSITIONS + 1) % 3], axis=1), 4)
    first, last = (Projection((stack * 0.1,)) for stack in stacks)
    return ops.experts(hidden, shares, routes, first, last)


_QUERIES, _KEYS = (LENGTH, HEADS, HEAD_DIM), (LENGTH, KV_HEADS, HEAD_DIM)
_ROWS = (LENGTH, HEAD_DIM)
#: Operation -> a use of it, and the shapes of that use's inputs.
_TRIALS: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "rms_norm": (lambda ops, *inputs: ops.rms_norm(*inputs, 1e-5), [_QUERIES, (HEAD_DIM,)]),
    "swiglu": (lambda ops, *inputs: ops.swiglu(*inputs), [_ROWS, _ROWS]),
    "rope": (_rope, [_QUERIES, _KEYS]),
    "attention": (_attention, [_QUERIES, _KEYS, _KEYS]),
    "tower_attention": (lambda ops, *inputs: ops.tower_attention(*inputs), [_KEYS] * 3),
    "experts": (_experts, [_ROWS, (LENGTH, 2), (4, 64, HEAD_DIM), (4, HEAD_DIM, 32)]),
    "label_scores": (
        lambda ops, hidden, head: ops.label_scores(hidden, head * 0.1, paddle.arange(LENGTH)),
        [_ROWS, _ROWS],
    ),
}


def operation_errors(ops: Ops, device: str, dtype: str) -> dict[str, float]:
    """For each operation, the largest relative error of its result and its gradients."""
    return {
        name: worst_error(_run(name, ops, device, dtype), _run(name, Ops(), "cpu", "float32"))
        for name in _TRIALS
    }


def worst_error(actual: list[Any], expected: list[Any]) -> float:
    errors = [np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in zip(actual, expected)]
    return float(np.max(errors))  # Unlike Python's, this maximum keeps a NaN.


def _run(name: str, ops: Ops, device: str, dtype: str) -> list[Any]:
    select_device(device)
    use, shapes = _TRIALS[name]
    random = np.random.default_rng(0)

    def draw(shape: Any) -> Tensor:
        return paddle.to_tensor(random.standard_normal(shape, np.float32))

    inputs = [draw(shape).astype(dtype) for shape in shapes]
    for tensor in inputs:
        tensor.stop_gradient = False
    result = use(ops, *inputs).astype("float32")
    (result * draw(result.shape)).sum().backward()
    return [t.astype("float32").numpy() for t in (result, *(tensor.grad for tensor in inputs))]
