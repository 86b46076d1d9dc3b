"""The commands that examine the hardware: `estimate` for memory, and `doctor` for correctness."""

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from erniekit import __version__
from erniekit.commands.data import build_training_loader, defaults_to_resume_with, open_datasets
from erniekit.config import Config, FinetuningArguments
from erniekit.config.runtime import Runtime, check_layout, has_bfloat16
from erniekit.device import (
    accelerator_counts,
    available_devices,
    import_paddle,
    prepare_device,
    select_device,
)
from erniekit.device_memory import Suggestion, parse_bytes
from erniekit.distributed import ParallelDims
from erniekit.errors import ErnieKitError
from erniekit.training import defaults
from erniekit.utils.cpu import AVX2, has_instructions
from erniekit.utils.process import CRASH_SIGNALS, preserve_signal_handlers

if TYPE_CHECKING:
    from erniekit.diagnostics.doctor import Comparison
    from erniekit.training.benchmark import Timing

#: Prefixes of the variables that change how an accelerator computes. None holds a secret.
_VARIABLES = ("XPU", "BKCL_", "NCCL_", "FLAGS_", "CUDA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE")


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """The peak memory that training needs on each device.

    Attributes:
        has_device: Whether this machine has the device. If not, the estimate assumes one with
            bfloat16 and FlashMask.
        parts: The bytes of the weights, gradients, activations and so on, at the peak.
        memory_bytes, fits: The memory of each device, and whether that is enough. None if unknown.
        remedies: If it does not fit, changes of settings that do, the mildest first. Each has
            `settings`, a list of `key=value`, and `peak_bytes`.
    """

    model: str
    device: str
    has_device: bool
    ranks: int
    compute_type: str
    quantisation: str | None
    peak_bytes: int
    parts: dict[str, int]
    memory_bytes: int | None
    fits: bool | None
    remedies: list[Suggestion]


def estimate(config: Config, *, memory: str | None = None) -> MemoryEstimate:
    """Estimate the memory that training would need. Needs neither the weights nor the device.

    `memory` is that of each device, such as "24GB". By default, this machine's device is asked.
    """
    capacity = None if memory is None else parse_bytes(memory)
    args, has_device = _resolve_device(config.finetuning)
    assert isinstance(args.nproc_per_node, int)
    check_layout(args, args.device, ranks := args.nproc_per_node * args.nnodes)
    dataset = open_datasets(config)["train"]
    dataset.enforce_policies()
    loader = build_training_loader(args, dataset)

    from erniekit.algorithms.base import build_algorithm
    from erniekit.checkpoint.model_files import ModelFiles
    from erniekit.checkpoint.trainable_model import TrainableModel
    from erniekit.diagnostics.memory_budget import DeviceSpec, MemoryBudget
    from erniekit.ops.collectives import Degrees

    files = ModelFiles(config.model.base)
    kept = defaults_to_resume_with(config)
    config, loader, _ = defaults.resolve(config, loader, files.config.hidden_size, kept)
    has_bf16 = None if has_device else True
    runtime = Runtime.from_args(args, args.device, ParallelDims(), trains=True, has_bf16=has_bf16)
    runtime.check_trainable(
        args.data_parallel_size(ranks), is_lora=config.model.fine_tuning == "LoRA"
    )
    spec = DeviceSpec()
    if has_device:
        spec = DeviceSpec.query(runtime, ranks // args.nnodes)
    capacity = capacity or spec.capacity
    select_device("cpu")
    tokenizer, labels = dataset.processor.tokenizer, dataset.head_labels()
    model = TrainableModel(files, config.model, tokenizer, Runtime(device="cpu"), labels)
    model.check_layout(
        Degrees(runtime.tensor_parallel, runtime.expert_parallel), runtime.quantisation
    )
    algorithm = build_algorithm(args, ParallelDims())
    algorithm.set_up(loader, model.files, Runtime(device="cpu"))
    spec = replace(spec, capacity=capacity)
    other_parameters = partial(algorithm.frozen_parameters, model)
    budget = MemoryBudget(model, loader, args, runtime, spec, other_parameters)
    return MemoryEstimate(
        model=files.name,
        device=runtime.kind,
        has_device=has_device,
        ranks=ranks,
        compute_type=runtime.compute_dtype,
        quantisation=runtime.quantisation,
        peak_bytes=budget.peak,
        parts=budget.parts,
        memory_bytes=capacity,
        fits=budget.fits,
        remedies=budget.suggest(capacity) if capacity and not budget.fits else [],
    )


def _resolve_device(args: FinetuningArguments) -> tuple[FinetuningArguments, bool]:
    """Return the settings with each `auto` decided, and whether this machine has their device."""
    with preserve_signal_handlers(CRASH_SIGNALS):
        paddle = import_paddle()
    device = paddle.get_device() if args.device == "auto" else args.device
    accelerators = accelerator_counts().get(device.partition(":")[0], 0)
    has_device = device == "cpu" or accelerators > 0
    processes = max(1, accelerators) if args.nproc_per_node == "auto" else args.nproc_per_node
    device = prepare_device(device) if has_device else device
    return replace(args, device=device, nproc_per_node=processes), has_device


@dataclass(frozen=True, kw_only=True)
class Installation:
    """The software's versions, the device types that Paddle supports, and the visible devices."""

    versions: dict[str, str]
    system: str
    device_types: list[str]
    devices: list[str]
    #: Whether this processor could run the CPU's compiled kernels, and they are not built.
    lacks_compiled_kernels: bool = False


@dataclass(frozen=True, kw_only=True)
class Accelerator:
    """The tested accelerator's product name, and the environment variables that affect it."""

    name: str | None
    environment: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class DtypeCheck:
    """How a device in one dtype compares with the reference operations on the CPU.

    Attributes:
        comparison: The measured errors and speed. None if the device raised `failure`.
        fallbacks: By dtype, the kernels that an accelerator leaves to the CPU. If Paddle does not
            tell, `fallbacks_failure` says why.
    """

    device: str
    dtype: str
    comparison: "Comparison | None" = None
    failure: str | None = None
    fallbacks: dict[str, list[str]] | None = None
    fallbacks_failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class DoctorReport:
    """What `doctor` found. `ok` is whether the device computes correctly in every dtype."""

    ok: bool
    installation: Installation
    accelerator: Accelerator | None
    checks: list[DtypeCheck]
    #: With `benchmark`, the steps of models of real shapes.
    timings: "list[Timing]"


def doctor(
    device: str = "auto",
    *,
    benchmark: bool = False,
    on_finding: Callable[[Any], object] = lambda finding: None,
) -> DoctorReport:
    """Report what this Paddle build can use, and test one device against the CPU.

    `on_finding` gets the Installation, the Accelerator, each DtypeCheck and each Timing as soon as
    it is known, since a broken driver may abort the process before this returns.
    """
    with preserve_signal_handlers(CRASH_SIGNALS):
        paddle = import_paddle()
    from erniekit.ops.cpu import compiled

    installation = Installation(
        versions={
            "erniekit": __version__,
            "Python": platform.python_version(),
            "Paddle": f"{paddle.__version__} ({paddle.version.commit[:7]})",
        },
        system=f"{platform.system()} {platform.machine()}",
        device_types=["cpu", *accelerator_counts()],
        devices=available_devices(),
        lacks_compiled_kernels=has_instructions(AVX2) and not compiled.library(),
    )
    on_finding(installation)
    device = prepare_device(device)
    accelerator = None
    if device != "cpu":
        environment = {k: v for k, v in os.environ.items() if k.startswith(_VARIABLES)}
        accelerator = Accelerator(name=_product_name(device), environment=environment)
        on_finding(accelerator)
    checks = []
    for dtype in _supported_dtypes(device):
        checks.append(_check_dtype(device, dtype))
        on_finding(checks[-1])
    ok = all(check.comparison and not check.comparison.beyond_tolerance for check in checks)
    timings = []
    if benchmark:
        from erniekit.training.benchmark import time_cases

        for timing in time_cases(device, "bfloat16" if has_bfloat16(device) else "float32"):
            timings.append(timing)
            on_finding(timing)
    return DoctorReport(
        ok=ok, installation=installation, accelerator=accelerator, checks=checks, timings=timings
    )


def _product_name(device: str) -> str | None:
    paddle = import_paddle()
    if device.startswith("xpu"):
        return str(paddle.base.core.get_xpu_device_version(int(device.partition(":")[2])))
    return paddle.device.cuda.get_device_name() if device.startswith("gpu") else None


def _supported_dtypes(device: str) -> list[str]:
    from erniekit.ops.fused import has_kernels

    dtypes = ["float32"]
    is_plug_in = not device.startswith(("gpu", "xpu"))
    if device != "cpu" and (not is_plug_in or has_kernels(device, ["matmul"], "float16")):
        dtypes.append("float16")
    if has_bfloat16(device):
        dtypes.append("bfloat16")
    return dtypes


def _check_dtype(device: str, dtype: str) -> DtypeCheck:
    from erniekit.diagnostics.doctor import compare_with_reference
    from erniekit.diagnostics.kernel_log import find_fallbacks

    try:
        comparison = compare_with_reference(device, dtype)
    except Exception as error:  # Whatever a device's kernels raise is the finding.
        return DtypeCheck(device=device, dtype=dtype, failure=f"{type(error).__name__}: {error}")
    check = DtypeCheck(device=device, dtype=dtype, comparison=comparison)
    if device == "cpu":
        return check
    try:
        return replace(check, fallbacks=find_fallbacks(device, dtype))
    except ErnieKitError as error:
        return replace(check, fallbacks_failure=str(error))
