"""Arguments and output of `estimate` and `doctor`."""

import json
import sys
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from erniekit import commands
from erniekit.cli import options as shared
from erniekit.commands.diagnose import Accelerator, DtypeCheck, Installation, MemoryEstimate
from erniekit.config import Config
from erniekit.device import import_paddle
from erniekit.device_memory import describe_suggestions, format_bytes
from erniekit.utils.text import counted, printable

if TYPE_CHECKING:
    from erniekit.training.benchmark import Timing


def add_estimate_arguments(parser: ArgumentParser) -> None:
    shared.add_config(parser)
    parser.add_argument(
        "--memory", metavar="SIZE", help="of each device, such as 24GB; default: what this one has"
    )
    shared.add_json(parser)


def run_estimate(options: Namespace) -> None:
    config = shared.get_config(options)
    estimate = commands.estimate(config, memory=options.memory)
    if options.json:
        report = {k: v for k, v in vars(estimate).items() if k not in ("model", "has_device")}
        print(json.dumps(report | {"remedies": [remedy._asdict() for remedy in estimate.remedies]}))
    else:
        shared.print_lines(_estimate_lines(estimate, config))


def _estimate_lines(estimate: MemoryEstimate, config: Config) -> Iterator[str]:
    precision = estimate.compute_type
    if estimate.quantisation:
        precision += f", with frozen projections in {estimate.quantisation}"
    yield (
        f"{estimate.model} ({config.finetuning.stage}, {config.model.fine_tuning}) on "
        f"{estimate.device}, {counted(estimate.ranks, 'rank')}, in {precision}"
    )
    yield f"Peak memory on each device: about {format_bytes(estimate.peak_bytes)}"
    yield from (f"  {name:12}{format_bytes(size):>12}" for name, size in estimate.parts.items())
    if not estimate.parts["gradients"]:
        yield "The peak comes before the gradients, which take the activations' place."
    elif not estimate.parts["activations"]:
        yield "The peak comes after the backward pass, which has freed the activations."
    if not estimate.has_device:
        yield "This machine has no such device, so the estimate assumes bfloat16 and FlashMask."
    if estimate.memory_bytes is None:
        yield "Add --memory 24GB to see which settings fit a size."
    elif estimate.fits:
        yield f"It fits in {format_bytes(estimate.memory_bytes)}."
    else:
        yield f"It does not fit. {describe_suggestions(estimate.remedies, estimate.memory_bytes)}"


def add_doctor_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="the device to test; default: auto")
    parser.add_argument(
        "--benchmark", action="store_true", help="also time training steps of ERNIE 4.5's shapes"
    )


def run_doctor(options: Namespace) -> int:
    import_paddle()  # The process is ours, so Paddle may keep the handlers that explain a crash.
    if commands.doctor(options.device, benchmark=options.benchmark, on_finding=_print_finding).ok:
        return 0
    print("Do not train with a compute_type that failed. Choose one that agrees.")
    return 1


def _print_finding(finding: "Installation | Accelerator | DtypeCheck | Timing") -> None:
    if isinstance(finding, Installation):
        versions = ", ".join(f"{name} {version}" for name, version in finding.versions.items())
        print(f"{versions}, {finding.system}")
        print(f"This build supports: {', '.join(finding.device_types)}")
        print(f"Devices: {', '.join(finding.devices)}")
        if finding.lacks_compiled_kernels:
            print("The CPU's faster kernels are not built. Install gcc, and then erniekit again.")
    elif isinstance(finding, Accelerator):
        if finding.name:
            print(f"Accelerator: {finding.name}")
        variables = sorted(f"{name}={value}" for name, value in finding.environment.items())
        print(printable(f"Environment: {' '.join(variables) or 'nothing set'}"))
    elif isinstance(finding, DtypeCheck):
        print("", *_check_lines(finding), sep="\n")
    else:
        print(printable(_describe_timing(finding)))
    sys.stdout.flush()  # The next test may crash the process.


def _describe_timing(timing: "Timing") -> str:
    subject = f"\n{timing.name}, in {timing.dtype}, with {timing.tokens:,} tokens a step"
    if timing.failure:
        return f"{subject}: FAILED with {timing.failure}"
    return (
        f"{subject}:\n  {timing.tokens / timing.seconds:,.0f} tokens/s, {timing.seconds:.3f} s a "
        f"step, peak memory {format_bytes(timing.peak_bytes)}"
    )


def _check_lines(check: DtypeCheck) -> Iterator[str]:
    subject, result = f"{check.device} in {check.dtype}", check.comparison
    if result is None:
        yield f"{subject}: FAILED with {check.failure}"
        return
    reference = "the reference operations" if check.device == "cpu" else "the CPU"
    verdict = f"agrees with {reference}"
    if result.beyond_tolerance:
        verdict = f"DISAGREES with {reference} in {', '.join(result.beyond_tolerance)}"
    yield f"{subject}, attention by {result.implementations['attention']}: {verdict}"
    yield f"  Relative errors, of which {result.tolerance:.0e} is allowed:"
    for name, error in result.errors.items():
        yield f"    {name:18}{error:.1e}  {result.implementations.get(name, '')}".rstrip()
    yield f"  Training a small model: {result.tokens_per_second:,.0f} tokens/s"
    if check.device == "cpu":
        return
    if check.fallbacks is None:
        yield f"  Which kernels fall back to the CPU is unknown. {check.fallbacks_failure}"
    else:
        heading = "  Kernels that fall back to the CPU, which is slow:"
        yield heading if check.fallbacks else f"{heading} none"
        for dtype, kernels in check.fallbacks.items():
            line = f"    {dtype}: {', '.join(kernels)}"
            yield textwrap.fill(line, 100, subsequent_indent=" " * 6)
    if fused := result.wrong_fused_operations:
        yield f"  To do without these fused kernels, set reference_ops={','.join(fused)}."
