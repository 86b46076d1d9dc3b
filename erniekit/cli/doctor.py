"""`erniekit doctor`: what this Paddle build can use, and whether a device computes rightly."""

import argparse
import platform

from erniekit import __version__
from erniekit.device import accelerator_counts, available_devices, import_paddle, select_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="the device to test; default: auto")


def run(options: argparse.Namespace) -> int:
    paddle = import_paddle()
    print(
        f"erniekit {__version__}, Python {platform.python_version()}, Paddle {paddle.__version__}"
    )
    print(f"This build supports: {', '.join(['cpu', *accelerator_counts()])}")
    print(f"Devices: {', '.join(available_devices())}", flush=True)
    select_device(options.device)
    device = paddle.get_device()

    from erniekit.evaluation.self_check import compare_with_reference

    dtypes = ["float32"]
    if device.startswith(("gpu", "xpu")):
        dtypes += ["float16", *["bfloat16"] * paddle.amp.is_bfloat16_supported()]
    against = "the reference operations" if device == "cpu" else "the CPU"
    passed = True
    for dtype in dtypes:
        try:
            result = compare_with_reference(device, dtype)
        except Exception as error:  # Whatever a device's kernels raise is the finding.
            print(f"{device} in {dtype}: FAILED with {type(error).__name__}: {error}")
            passed = False
            continue
        wrong = result.beyond_tolerance
        print(
            f"{device} in {dtype}, attention by {result.attention_name}: "
            + (
                f"DISAGREES with {against} in {', '.join(wrong)}"
                if wrong
                else f"agrees with {against}"
            )
        )
        errors = ", ".join(f"{name} {error:.1e}" for name, error in result.errors.items())
        print(f"  Relative errors, of which {result.tolerance:.0e} is allowed: {errors}")
        passed &= not wrong
    if not passed:
        print("Do not train with a compute_type that failed. Choose one that agrees.")
    return 0 if passed else 1
