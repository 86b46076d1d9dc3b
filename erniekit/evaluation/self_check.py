"""A device's operations, and a small model made of them, against the reference set on the CPU."""

from collections.abc import Mapping
from typing import NamedTuple

from erniekit.evaluation.trial import Trial
from erniekit.ops.reference import Ops
from erniekit.ops.self_check import operation_errors, worst_error
from erniekit.runtime import Runtime

#: The largest relative error that rounding explains. Cards may multiply float32 in TF32.
TOLERANCES = {"float32": 1e-2, "float16": 2e-2, "bfloat16": 8e-2}
_CPU_TOLERANCE = 2e-3


class Comparison(NamedTuple):
    #: Operation -> how the device does it.
    ways: Mapping[str, str]
    #: Relative errors: of the model's `loss`, `gradients` and `generation`, and of each operation.
    errors: dict[str, float]
    tolerance: float
    tokens_per_second: float

    @property
    def beyond_tolerance(self) -> list[str]:
        return [name for name, error in self.errors.items() if not error <= self.tolerance]


def compare_with_reference(device: str, dtype: str) -> Comparison:
    reference = Trial(Runtime(device="cpu"), Ops())
    expected, logits = reference.scores_and_gradients(), reference.plain_logits()
    trial = Trial(runtime := Runtime(device=device, compute_dtype=dtype))
    actual, ops = trial.scores_and_gradients(), trial.model.ops
    errors = {
        "loss": worst_error(actual[:1], expected[:1]),
        "gradients": worst_error(actual[1:], expected[1:]),
        "generation": worst_error([trial.cached_logits()], [logits]),
    }
    speed = trial.tokens_per_second()
    errors |= operation_errors(ops, device, runtime.weight_dtype)
    tolerance = _CPU_TOLERANCE if (device, dtype) == ("cpu", "float32") else TOLERANCES[dtype]
    return Comparison(ops.ways, errors, tolerance, speed)
