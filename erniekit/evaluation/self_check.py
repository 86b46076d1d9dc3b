"""A tiny model's loss and gradients on a device, against the CPU's."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import paddle

from erniekit.data.batches.forest import IGNORE
from erniekit.device import select_device
from erniekit.models.decoder import Decoder
from erniekit.models.shape import Architecture
from erniekit.models.store.tensors import assign

#: The largest relative error that rounding explains.
TOLERANCES = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 8e-2}

_SHAPE = Architecture(
    model_type="llama",
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=64,
    norm_epsilon=1e-5,
    rope={"rope_type": "default", "rope_theta": 10000.0},
    tied=True,
    qkv_bias=False,
    output_bias=False,
    mlp_bias=False,
    settings={},
)
# A prompt of 40 tokens with two answers, then an unrelated sample: (length, depth, visible until).
_RUNS = ((40, 0, 170), (60, 40, 100), (70, 40, 170), (86, 0, 256))


class Comparison(NamedTuple):
    dtype: str
    attention_path: str
    loss_error: float
    gradient_error: float

    @property
    def agrees(self) -> bool:
        return all(e <= TOLERANCES[self.dtype] for e in (self.loss_error, self.gradient_error))


def compare_with_cpu(device: str, dtype: str) -> Comparison:
    """On the CPU itself, compare the tuned attention with the dense one."""
    _, expected_scores, expected_gradients = _run("cpu", "float32", dense=device == "cpu")
    path, scores, gradients = _run(device, dtype, dense=False)
    gradient_errors = list(map(_error, gradients, expected_gradients))
    return Comparison(dtype, path, _error(scores, expected_scores), float(np.max(gradient_errors)))


def _run(device: str, dtype: str, *, dense: bool) -> tuple[str, Any, list[Any]]:
    select_device(device)
    random = np.random.default_rng(0)
    decoder = _DenseDecoder(_SHAPE) if dense else Decoder(_SHAPE)
    for parameter in decoder.parameters():
        assign(parameter, random.normal(parameter.ndim == 1, 0.08, parameter.shape))
    arrays = {
        "input_ids": random.integers(256, size=256),
        "labels": np.where(np.arange(256) < 40, IGNORE, random.integers(256, size=256)),
        "position_ids": np.concatenate([np.arange(n) + depth for n, depth, _ in _RUNS]),
        "attn_mask_startend_row_indices": np.concatenate([[end] * n for n, _, end in _RUNS]),
    }
    mixed: Any = nullcontext()
    if dtype != "float32":
        paddle.amp.decorate(decoder, level="O2", dtype=dtype)
        mixed = paddle.amp.auto_cast(level="O2", dtype=dtype)
    with mixed:
        path = decoder.attention_path
        scores = decoder({key: paddle.to_tensor(array[None]) for key, array in arrays.items()})
    scores.sum().backward()
    gradients = [parameter.grad.astype("float32").numpy() for parameter in decoder.parameters()]
    return path, scores.astype("float32").numpy(), gradients


class _DenseDecoder(Decoder):
    attention_path = "dense"


def _error(actual: Any, expected: Any) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
