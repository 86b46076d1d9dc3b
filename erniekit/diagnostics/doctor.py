"""Check a device's operations, and a small model made of them, against the reference on the CPU."""

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.checkpoint.loading import assign, choose_ops, empty_init
from erniekit.config.runtime import Runtime
from erniekit.config.validators import OPERATIONS
from erniekit.data.batching.forest import FlatBatch
from erniekit.device import select_device
from erniekit.inference.kv_cache import KVCache
from erniekit.models.attention import AttentionConfig
from erniekit.models.config import LayerConfig, ModelConfig
from erniekit.models.decoder import Decoder
from erniekit.models.inputs import HostInput
from erniekit.models.mlp import MLPConfig
from erniekit.models.rope import Rope
from erniekit.ops.attention import AttentionLayout, SequenceSlice
from erniekit.ops.fused import HOPPER_ATTENTION, fused_adamw
from erniekit.ops.moe import Projection
from erniekit.ops.reference import Ops

#: The largest relative error that rounding explains. GPUs may multiply float32 in TF32.
TOLERANCES = {"float32": 1e-2, "float16": 2e-2, "bfloat16": 8e-2}
_CPU_TOLERANCE = 2e-3

HEADS, KV_HEADS, HEAD_DIM, LENGTH = 4, 2, 64, 256
# A prompt of 40 tokens with two answers, then an unrelated sample: (length, depth, visible until).
_SEQUENCES = ((40, 0, 170), (60, 40, 100), (70, 40, 170), (86, 0, 256))
POSITIONS = np.concatenate([np.arange(length) + depth for length, depth, _ in _SEQUENCES])
VISIBLE_UNTIL = np.concatenate([[end] * length for length, _, end in _SEQUENCES])
_ATTENTION = AttentionConfig(
    num_heads=HEADS,
    num_kv_heads=KV_HEADS,
    head_dim=HEAD_DIM,
    rope=Rope(dim=HEAD_DIM, rope_theta=10000.0),
)
_CONFIG = ModelConfig(
    vocab_size=256,
    hidden_size=128,
    layers=(LayerConfig(mixer=_ATTENTION, feed_forward=MLPConfig(intermediate_size=256)),) * 2,
    rms_norm_eps=1e-5,
    tie_word_embeddings=True,
)
_PROMPT, _ANSWER = 40, 4
_TIMED_SECONDS = 0.5


def _rope(ops: Ops, query: Tensor, key: Tensor) -> Tensor:
    results: list[Tensor] = []
    for interleaved in (False, True):
        angles = np.outer(POSITIONS, 0.8 ** np.arange(HEAD_DIM // 2)).astype(np.float32)
        angles = angles.repeat(2, axis=1) if interleaved else np.tile(angles, 2)
        cos, sin = paddle.to_tensor(np.cos(angles)), paddle.to_tensor(np.sin(angles))
        results += ops.rope(cos, sin, interleaved=interleaved)(query, key)
    return paddle.concat(results, axis=1)


def _attention(ops: Ops, *parts: Tensor) -> Tensor:
    attention = ops.attention(AttentionLayout(VISIBLE_UNTIL, [LENGTH], _ATTENTION.shape))
    tensors = {name: paddle.to_tensor(array) for name, array in attention.arrays.items()}
    return attention.on_device(tensors)(0, *parts)


def _experts(ops: Ops, hidden: Tensor, routing_weights: Tensor, *stacks: Tensor) -> Tensor:
    """Each token has two of the first three experts, and the fourth is idle."""
    chosen = np.stack([POSITIONS % 3, (POSITIONS + 1) % 3], axis=1)
    dispatch = ops.dispatch(paddle.to_tensor(chosen), 4)
    first, last = (Projection((stack * 0.1,)) for stack in stacks)
    return ops.experts(hidden, routing_weights, dispatch, first, last)


def _varlen_attention(ops: Ops, *parts: Tensor) -> Tensor:
    sizes = [length for length, _, _ in _SEQUENCES]
    if attend := ops.varlen_attention(sizes, HEAD_DIM):
        return attend(*parts)
    return paddle.concat(list(map(ops.tower_attention, *(part.split(sizes) for part in parts))))


def _label_scores(ops: Ops, hidden: Tensor, head: Tensor) -> Tensor:
    """With a frozen head, with a trained one, and for a loss that only sums them."""
    head, labels = head * 0.1, paddle.arange(LENGTH)
    each = [ops.label_scores(hidden, table, labels) for table in (head.detach(), head)]
    return paddle.concat([*each, ops.summed_label_scores(hidden, head, labels).mean(keepdim=True)])


def _quantized_linear(ops: Ops, hidden: Tensor) -> Tensor:
    """A GPU has one kernel for a few rows, and another for many. The values are exact in int8."""
    matrix = np.random.default_rng(1).integers(-127, 128, (2 * HEAD_DIM, HEAD_DIM))
    matrix[:, 0] = 127
    weight = ops.quantize("wint8", (matrix / 128).astype(np.float32))
    parts = hidden.split([2, LENGTH - 2])
    with paddle.no_grad(), ops.inference_mode():  # The CPU has another for generation.
        generating = weight.linear(hidden, ops.matmul)
    return paddle.concat([generating, *(weight.linear(part, ops.matmul) for part in parts)])


_QUERIES, _KEYS = (LENGTH, HEADS, HEAD_DIM), (LENGTH, KV_HEADS, HEAD_DIM)
_ROWS = (LENGTH, HEAD_DIM)
#: Operation -> a function that calls it, and the shapes of its inputs.
_OPERATION_CASES: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "rms_norm": (lambda ops, *inputs: ops.rms_norm(*inputs, 1e-5), [_QUERIES, (HEAD_DIM,)]),
    "swiglu": (lambda ops, *inputs: ops.swiglu(*inputs), [_ROWS, _ROWS]),
    "rope": (_rope, [_QUERIES, _KEYS]),
    "attention": (_attention, [_QUERIES, _KEYS, _KEYS]),
    "tower_attention": (lambda ops, *inputs: ops.tower_attention(*inputs), [_KEYS] * 3),
    "varlen_attention": (_varlen_attention, [_KEYS] * 3),
    "experts": (_experts, [_ROWS, (LENGTH, 2), (4, 64, HEAD_DIM), (4, HEAD_DIM, 32)]),
    "label_scores": (_label_scores, [_ROWS, _ROWS]),
    "quantized_linear": (_quantized_linear, [_ROWS]),
}


def worst_error(actual: list[Any], expected: list[Any]) -> float:
    """Return the largest relative error, in the L2 norm, among pairs of arrays."""
    errors = [np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in zip(actual, expected)]
    return float(np.max(errors))  # Unlike Python's, this maximum keeps a NaN.


def _result_and_gradients(name: str, ops: Ops, device: str, dtype: str) -> list[Any]:
    """Run an operation forward and backward, on the same random inputs on every device."""
    select_device(device)
    call, shapes = _OPERATION_CASES[name]
    random = np.random.default_rng(0)

    def draw(shape: Any) -> Tensor:
        return paddle.to_tensor(random.standard_normal(shape, np.float32))

    inputs = [draw(shape).astype(dtype) for shape in shapes]
    for tensor in inputs:
        tensor.stop_gradient = False
    result = call(ops, *inputs).astype("float32")
    (result * draw(result.shape)).sum().backward()
    return [_on_host(t) for t in (result, *(tensor.grad for tensor in inputs))]


def _adamw_error(dtype: str) -> float:
    """Compare two updates by the current device's fused AdamW with the formula."""
    random, rate, decay, (beta1, beta2) = np.random.default_rng(0), 0.1, 0.5, (0.9, 0.99)
    exact = [random.standard_normal(size, np.float32) for size in (70_000, 3)]
    gradients = [random.standard_normal(values.shape, np.float32) for values in exact]
    weights, grads = ([paddle.to_tensor(a).astype(dtype) for a in of] for of in (exact, gradients))
    states = [
        {
            **{kind: paddle.zeros(values.shape) for kind in ("moment1", "moment2")},
            **{"beta1_pow_acc": paddle.full([1], beta1), "beta2_pow_acc": paddle.full([1], beta2)},
            **({} if dtype == "float32" else {"master_weights": paddle.to_tensor(values)}),
        }
        for values in exact
    ]
    for _ in range(2):
        fused_adamw(weights, grads, states, paddle.full([1], rate), (beta1, beta2), 1e-8, decay)
        # While the gradient stays the same, Adam's step is its sign.
        exact = [w * (1 - rate * decay) - rate * np.sign(g) for w, g in zip(exact, gradients)]
    return worst_error(list(map(_on_host, weights)), exact)


class ProbeModel:
    """A small model with fixed weights and data, which gives the same numbers on a correct device.

    It makes its device the current one, so only the newest instance can be used.
    """

    def __init__(self, runtime: Runtime, ops: Ops | None = None) -> None:
        select_device(runtime.device)
        with empty_init(runtime.weight_dtype):
            self.model = Decoder(_CONFIG, ops or choose_ops(runtime))
        random = np.random.default_rng(0)
        for parameter in self.model.parameters():
            mean = 1 if parameter.ndim == 1 else 0  # A norm's scale, or a matrix.
            assign(parameter, random.normal(mean, 0.08, parameter.shape))
        ids, labels = random.integers(_CONFIG.vocab_size, size=(2, LENGTH))
        scored = np.arange(_PROMPT, LENGTH)
        self._flat = FlatBatch(ids, POSITIONS, VISIBLE_UNTIL, [LENGTH], scored, labels[scored])
        self._adamw = paddle.optimizer.AdamW(
            1e-5, parameters=self.model.parameters(), multi_precision=True
        )

    def logprobs_and_gradients(self) -> list[NDArray[Any]]:
        logprobs = self._forward_backward()
        return [_on_host(t) for t in (logprobs, *(p.grad for p in self.model.parameters()))]

    @paddle.no_grad()
    def plain_logits(self) -> NDArray[Any]:
        """Return the logits of a few tokens after a prompt, from one pass without a KV cache."""
        flat = FlatBatch.from_sequence(self._flat.ids[: _PROMPT + _ANSWER])
        return _on_host(self.model.logits(self.model.upload(self.model.prepare(flat))))[_PROMPT:]

    @paddle.no_grad()
    def cached_logits(self) -> NDArray[Any]:
        """Return `plain_logits` as generation computes them: a prefill, then a token at a time."""
        cache = KVCache(self.model)
        cache.grow(_PROMPT + _ANSWER)
        slots = cache.take(_PROMPT + _ANSWER)
        decode = self.model.decoding(1)
        logits = []
        for start, end in itertools.pairwise([0, *range(_PROMPT, _PROMPT + _ANSWER + 1)]):
            sequence = SequenceSlice(slots[:end], end - start)
            attention = cache.prepare([sequence])
            flat = FlatBatch.from_sequence(self._flat.ids[start:end], start)
            compute = decode if start else self.model.logits
            logits.append(_on_host(compute(self.model.upload(HostInput(flat, attention)))))
        return np.concatenate(logits)[_PROMPT:]

    def step(self) -> None:
        logprobs = self._forward_backward()
        self._adamw.step()
        self._adamw.clear_grad(set_to_zero=False)
        logprobs.numpy()  # Waits for the device.

    def tokens_per_second(self) -> float:
        self.step()
        steps, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < _TIMED_SECONDS:
            self.step()
            steps += 1
        return steps * LENGTH / seconds

    def _forward_backward(self) -> Tensor:
        logprobs = self.model(self.model.upload(self.model.prepare(self._flat)))
        logprobs.sum().backward()
        return logprobs


def _on_host(tensor: Tensor) -> NDArray[Any]:
    return tensor.astype("float32").numpy()


class Comparison(NamedTuple):
    """A device's results against those of the reference operations on the CPU."""

    #: Operation -> how the device computes it.
    implementations: Mapping[str, str]
    #: Relative errors: of the model's `loss`, `gradients` and `generation`, and of each operation.
    errors: dict[str, float]
    tolerance: float
    tokens_per_second: float

    @property
    def beyond_tolerance(self) -> list[str]:
        return [name for name, error in self.errors.items() if not error <= self.tolerance]

    @property
    def wrong_fused_operations(self) -> list[str]:
        """The operations beyond tolerance that the setting `reference_ops` can replace."""
        wrong = [name for name in self.beyond_tolerance if name in OPERATIONS]
        kernels = {name: self.implementations.get(name, "reference") for name in wrong}
        return [
            "hopper_attention" if kernel == HOPPER_ATTENTION else name
            for name, kernel in kernels.items()
            if kernel not in ("reference", "dense")
        ]


def compare_with_reference(device: str, dtype: str) -> Comparison:
    """Run a small model and each operation on a device, and measure their errors."""
    reference = ProbeModel(Runtime(device="cpu"), Ops())
    expected, logits = reference.logprobs_and_gradients(), reference.plain_logits()
    runtime = Runtime(device=device, compute_dtype=dtype)
    probe = ProbeModel(runtime)
    actual, ops = probe.logprobs_and_gradients(), probe.model.ops
    errors = {
        "loss": worst_error(actual[:1], expected[:1]),
        "gradients": worst_error(actual[1:], expected[1:]),
        "generation": worst_error([probe.cached_logits()], [logits]),
    }
    speed = probe.tokens_per_second()
    for name in _OPERATION_CASES:
        actual = _result_and_gradients(name, ops, device, runtime.weight_dtype)
        errors[name] = worst_error(actual, _result_and_gradients(name, Ops(), "cpu", "float32"))
    if ops.has_fused_adamw:
        select_device(device)
        errors["adamw"] = _adamw_error(runtime.weight_dtype)
    tolerance = _CPU_TOLERANCE if (device, dtype) == ("cpu", "float32") else TOLERANCES[dtype]
    return Comparison(ops.implementations, errors, tolerance, speed)
