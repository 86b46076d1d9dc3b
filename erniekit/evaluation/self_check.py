"""A device's operations, and a tiny model made of them, against the reference set on the CPU."""

from typing import Any, NamedTuple

import numpy as np
import paddle

from erniekit.data.batches.flat import Flat
from erniekit.device import select_device
from erniekit.models.decoder import Decoder
from erniekit.models.rotary import Rope
from erniekit.models.shape import Shape
from erniekit.models.store.tensors import assign
from erniekit.ops import self_check as trial
from erniekit.ops.choice import choose_ops
from erniekit.ops.reference import Ops
from erniekit.runtime import Runtime

#: The largest relative error that rounding explains.
TOLERANCES = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 8e-2}

_SHAPE = Shape(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=trial.HEADS,
    num_key_value_heads=trial.KV_HEADS,
    head_dim=trial.HEAD_DIM,
    rms_norm_eps=1e-5,
    rope=Rope(rope_theta=10000.0),
    tie_word_embeddings=True,
)


class Comparison(NamedTuple):
    attention_name: str
    #: Relative errors: of the model's `loss` and `gradients`, and then of each operation.
    errors: dict[str, float]
    tolerance: float

    @property
    def beyond_tolerance(self) -> list[str]:
        return [name for name, error in self.errors.items() if not error <= self.tolerance]


def compare_with_reference(device: str, dtype: str) -> Comparison:
    ops = choose_ops(device, dtype, _SHAPE.head_dim)
    expected = _run(Ops(), Runtime(device="cpu"))
    actual = _run(ops, Runtime(device=device, compute_dtype=dtype))
    errors = {
        "loss": trial.worst_error(actual[:1], expected[:1]),
        "gradients": trial.worst_error(actual[1:], expected[1:]),
        **trial.operation_errors(ops, device, dtype),
    }
    return Comparison(ops.attention_name, errors, TOLERANCES[dtype])


def _run(ops: Ops, runtime: Runtime) -> list[Any]:
    """The labels' scores, and then each parameter's gradient."""
    select_device(runtime.device)
    random = np.random.default_rng(0)
    model = Decoder(_SHAPE, ops)
    for parameter in model.parameters():
        assign(parameter, random.normal(parameter.ndim == 1, 0.08, parameter.shape))
    if runtime.weight_dtype != "float32":
        paddle.amp.decorate(model, level="O2", dtype=runtime.weight_dtype)
    ids, labels = random.integers(_SHAPE.vocab_size, size=(2, trial.LENGTH))
    scored = np.arange(40, trial.LENGTH)
    flat = Flat(ids, trial.POSITIONS, trial.VISIBLE_UNTIL, [trial.LENGTH], scored, labels[scored])
    with runtime.autocast():
        scores = model(model.upload(model.prepare(flat)))
    scores.sum().backward()
    return [t.astype("float32").numpy() for t in (scores, *(p.grad for p in model.parameters()))]
