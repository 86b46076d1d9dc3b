"""AdamW with ERNIEKit's schedule and layer-wise rates."""

import math
from typing import Any

import paddle
from paddle import Tensor

from erniekit.config import FinetuningArguments
from erniekit.models.decoder import Decoder
from erniekit.runs.tensor_state import trained_parameters


def warmup_length(run: FinetuningArguments, total: int) -> int:
    return run.warmup_steps or math.ceil(run.warmup_ratio * total)


def learning_rate(run: FinetuningArguments, step: int, total: int) -> float:
    """The rate of the step that follows `step` finished ones."""
    warmup = warmup_length(run, total)
    if step < warmup:
        return run.learning_rate * step / warmup
    progress = min(1, (step - warmup) / max(1, total - warmup))
    left = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    floor = min(run.min_lr, run.learning_rate)
    return floor + (run.learning_rate - floor) * left.get(run.lr_scheduler_type, 1)


def layer_rate(name: str, layers: int, bound: float) -> float:
    """The factor on a parameter's rate: `bound` for the embeddings, 1 for the head."""
    if "embed_tokens" in name:
        depth = 0
    else:
        depth = int(name.split(".")[2]) if ".layers." in name else layers + 2
    return bound + (1 - bound) * depth / (layers + 2)


def make_schedule(run: FinetuningArguments, total: int) -> Any:
    return paddle.optimizer.lr.LambdaDecay(1.0, lambda step: learning_rate(run, step, total))


def make_optimizer(decoder: Decoder, run: FinetuningArguments, schedule: Any) -> Any:
    parameters = trained_parameters(decoder)
    for name, parameter in parameters.items():
        # AdamW's own lr_ratio does not exist on the CPU. LoRA+ uses this attribute too.
        factor = layer_rate(name, decoder.config.layers, run.layerwise_lr_decay_bound)
        parameter.optimize_attr["learning_rate"] *= factor
    decayed = {parameter.name for parameter in parameters.values() if parameter.ndim > 1}
    on_cpu = decoder.head_weight.place.is_cpu_place()
    clip = _InPlaceClip if on_cpu else paddle.nn.ClipGradByGlobalNorm
    return paddle.optimizer.AdamW(
        learning_rate=schedule,
        beta1=run.adam_beta1,
        beta2=run.adam_beta2,
        epsilon=run.adam_epsilon,
        parameters=list(parameters.values()),
        weight_decay=run.weight_decay,
        apply_decay_param_fun=decayed.__contains__,
        grad_clip=clip(run.max_grad_norm) if run.max_grad_norm else None,
        multi_precision=decoder.head_weight.dtype != paddle.float32,
    )


class _InPlaceClip(paddle.nn.ClipGradByGlobalNorm):
    """On the CPU, Paddle's own clip copies every gradient and takes longer than AdamW."""

    def _dygraph_clip(self, pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        flat = (gradient.flatten() for _, gradient in pairs)
        norm = math.sqrt(sum(float(paddle.matmul(values, values)) for values in flat))
        if norm > self.clip_norm:
            for _, gradient in pairs:
                gradient.scale_(self.clip_norm / norm)
        return pairs
