"""From settings to precision, sharding and the rest of PaddleNLP's TrainingArguments."""

import dataclasses
from typing import Any

import paddle

from erniekit import distributed
from erniekit.config import FinetuningArguments
from erniekit.config.section import Mark, marked
from erniekit.data.batches.geometry import Geometry
from erniekit.errors import ConfigError
from erniekit.models.paddlenlp_import import import_paddlenlp

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_ACCELERATOR_ONLY: dict[str, Any] = marked(Mark.ACCELERATOR, FinetuningArguments) | {
    "compute_type": "fp32"
}


def for_device(run: FinetuningArguments, device: str) -> tuple[FinetuningArguments, list[str]]:
    """The settings as they apply on this device, and the keys that do not apply."""
    if run.compute_type == "auto":
        has_bf16 = device.startswith("gpu") and paddle.amp.is_bfloat16_supported()
        run = dataclasses.replace(run, compute_type="bf16" if has_bf16 else "fp32")
    if device == "cpu":
        idle = [key for key, value in _ACCELERATOR_ONLY.items() if getattr(run, key) != value]
        return dataclasses.replace(run, **_ACCELERATOR_ONLY), idle
    # Paddle would only warn, and then compute without mixed precision.
    if run.compute_type == "bf16" and _lacks_bfloat16(device):
        raise ConfigError(f"compute_type: {device} has no bfloat16. Use fp16 or fp32.")
    return run, []


def _lacks_bfloat16(device: str) -> bool:
    if device.startswith("xpu") and paddle.is_compiled_with_xpu():
        # What Paddle's autocast asks. XPU2 has some bfloat16 kernels, but not enough for it.
        from paddle.amp.auto_cast import _is_xpu_bfloat16_supported

        return not _is_xpu_bfloat16_supported()
    return device.startswith("gpu") and not paddle.amp.is_bfloat16_supported()


def check_combination(run: FinetuningArguments, ranks: int) -> None:
    """Refuse what PaddleNLP's Trainer would ignore, get wrong or crash on."""
    degree = ranks if run.sharding_parallel_degree == -1 else run.sharding_parallel_degree
    sharding = run.sharding if min(degree, ranks) > 1 else "none"
    has_master_grad = run.amp_master_grad and run.fp16_opt_level == "O2"
    if sharding != "none" and ranks % degree:
        raise ConfigError(f"sharding_parallel_degree: {degree} does not divide {ranks} ranks.")
    if sharding == "stage2" and run.offload_optim:
        raise ConfigError("offload_optim does nothing with stage2. Remove it, or use stage1.")
    if sharding == "stage2" and has_master_grad and degree < ranks:
        raise ConfigError(
            "amp_master_grad with stage2 needs one sharding group. "
            "Set sharding_parallel_degree to -1, or use stage1."
        )
    if sharding == "none" and has_master_grad and run.compute_type == "fp16":
        raise ConfigError(
            "amp_master_grad with fp16 needs sharding over several ranks: without it, gradients "
            "are neither unscaled nor checked for overflow. Set it to false, or use bf16."
        )


def weight_dtype(run: FinetuningArguments) -> str:
    return _DTYPES[run.compute_type] if run.fp16_opt_level == "O2" else "float32"


def trainer_options(
    run: FinetuningArguments, device: str, geometry: Geometry, max_steps: int
) -> dict[str, Any]:
    return {
        "output_dir": run.output_dir,
        "device": device.partition(":")[0],
        "seed": run.seed,
        "max_steps": max_steps,
        "per_device_train_batch_size": geometry.batch_size,
        "gradient_accumulation_steps": geometry.accumulation,
        "recompute": run.recompute,
        "bf16": run.compute_type == "bf16",
        "fp16": run.compute_type == "fp16",
        "fp16_opt_level": run.fp16_opt_level,
        "amp_master_grad": run.amp_master_grad and run.fp16_opt_level == "O2",
        "amp_custom_white_list": list(run.amp_custom_white_list),
        "amp_custom_black_list": list(run.amp_custom_black_list),
        "scale_loss": run.scale_loss,
        "sharding": "" if run.sharding == "none" else run.sharding,
        "sharding_parallel_degree": -1 if run.sharding == "none" else run.sharding_parallel_degree,
        "offload_optim": run.offload_optim,
        "release_grads": device == "cpu",
        "ddp_find_unused_parameters": False,
        # The data's order, logging, evaluation and saving are ours.
        "ignore_data_skip": True,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "unified_checkpoint": False,
    }


def training_arguments(options: dict[str, Any]) -> Any:
    import_paddlenlp()
    from paddlenlp.trainer import TrainingArguments

    ranks = distributed.world_size()
    degree = options["sharding_parallel_degree"]
    degree = ranks if degree == -1 else degree
    if options["sharding"] and min(degree, ranks) > 1:
        # TrainingArguments would do this, but not once the ranks have joined, as ours have.
        strategy = paddle.distributed.fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": ranks // degree, "sharding_degree": degree}
        paddle.distributed.fleet.init(is_collective=True, strategy=strategy)
    return TrainingArguments(**options)
