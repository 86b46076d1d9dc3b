"""`erniekit doctor`: what this Paddle build can use, and whether a device computes rightly."""

import argparse
import os
import platform
import textwrap

from erniekit import __version__
from erniekit.config.runtime import has_bfloat16
from erniekit.config.validators import OPERATIONS
from erniekit.device import accelerator_counts, available_devices, import_paddle, take_device
from erniekit.errors import ErnieKitError
from erniekit.utils.text import printable

#: Variables that change how a card computes. None holds a secret.
_REPORTED = ("XPU", "BKCL_", "NCCL_", "FLAGS_", "CUDA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="the device to test; default: auto")


def run(options: argparse.Namespace) -> int:
    paddle = import_paddle()
    print(
        f"erniekit {__version__}, Python {platform.python_version()}, Paddle {paddle.__version__} "
        f"({paddle.version.commit[:7]}), {platform.system()} {platform.machine()}"
    )
    print(f"This build supports: {', '.join(['cpu', *accelerator_counts()])}")
    print(f"Devices: {', '.join(available_devices())}", flush=True)
    device = take_device(options.device)
    dtypes = ["float32"]
    if device != "cpu":
        if card := _card(device):
            print(f"Card: {card}")
        variables = sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith(_REPORTED))
        print(printable(f"Environment: {' '.join(variables) or 'nothing set'}"))
        dtypes += ["float16"] * _has_float16(device)
    dtypes += ["bfloat16"] * has_bfloat16(device)
    passed = [_check(device, dtype) for dtype in dtypes]
    if not all(passed):
        print("Do not train with a compute_type that failed. Choose one that agrees.")
    return 0 if all(passed) else 1


def _card(device: str) -> str | None:
    paddle = import_paddle()
    if device.startswith("xpu"):
        return str(paddle.base.core.get_xpu_device_version(int(device.partition(":")[2])))
    return paddle.device.cuda.get_device_name() if device.startswith("gpu") else None


def _has_float16(device: str) -> bool:
    from erniekit.ops.fused import has_kernels

    return device.startswith(("gpu", "xpu")) or has_kernels(device, ["matmul"], "float16")


def _check(device: str, dtype: str) -> bool:
    from erniekit.diagnostics.doctor import compare_with_reference

    try:
        result = compare_with_reference(device, dtype)
    except Exception as error:  # Whatever a device's kernels raise is the finding.
        print(f"\n{device} in {dtype}: FAILED with {type(error).__name__}: {error}")
        return False
    against = "the reference operations" if device == "cpu" else "the CPU"
    wrong = result.beyond_tolerance
    verdict = (
        f"DISAGREES with {against} in {', '.join(wrong)}" if wrong else f"agrees with {against}"
    )
    print(f"\n{device} in {dtype}, attention by {result.ways['attention']}: {verdict}")
    print(f"  Relative errors, of which {result.tolerance:.0e} is allowed:")
    for name, difference in result.errors.items():
        print(f"    {name:13}{difference:.1e}  {result.ways.get(name, '')}".rstrip())
    print(f"  Training a small model: {result.tokens_per_second:,.0f} tokens/s", flush=True)
    if device != "cpu":
        _print_fallbacks(device, dtype)
        fused = [
            n for n in wrong if n in OPERATIONS and result.ways[n] not in ("reference", "dense")
        ]
        if fused:
            print(f"  To do without these fused kernels, set reference_ops={','.join(fused)}.")
    return not wrong


def _print_fallbacks(device: str, dtype: str) -> None:
    from erniekit.diagnostics.kernel_log import fallbacks

    try:
        calls = fallbacks(device, dtype)
    except ErnieKitError as error:
        print(f"  Which kernels fall back to the CPU is unknown. {error}")
        return
    print(f"  Kernels that fall back to the CPU, which is slow:{'' if calls else ' none'}")
    for kind in sorted({call.dtype for call in calls}):
        names = ", ".join(call.kernel for call in calls if call.dtype == kind)
        print(textwrap.fill(names, 100, initial_indent=f"    {kind}: ", subsequent_indent=" " * 6))
