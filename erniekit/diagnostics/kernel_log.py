"""Which kernels Paddle runs, read from its own log.

The log's level is fixed as Paddle loads, so the work is done in a child process:

python -m erniekit.diagnostics.kernel_log DEVICE DTYPE
"""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from erniekit.config.runtime import Runtime
from erniekit.device import original_environment, prepare_device
from erniekit.errors import ErnieKitError

#: The environment in which Paddle logs each call to stderr.
LOGGING = {"GLOG_v": "6", "GLOG_minloglevel": "0", "GLOG_logtostderr": "1"}

_LINE = re.compile(
    r"API kernel key: \[(?P<backend>\w+), .*, (?P<dtype>\w+)\]$"
    r"|(?P<fell_back>fallbacking to CPU one)"
    r"|\] (?P<kernel>\w+) (API )?kernel: \{",
    re.MULTILINE,
)


class KernelCall(NamedTuple):
    """A kernel that Paddle was asked to run on an accelerator."""

    kernel: str
    dtype: str
    #: Whether the device lacks the kernel, so that tensors went to the CPU and back.
    fell_back: bool


def parse_kernel_calls(log: str) -> set[KernelCall]:
    """Parse Paddle's log for the calls that were meant for an accelerator."""
    calls, key, fell_back = set(), None, False
    for line in _LINE.finditer(log):
        if line["backend"]:
            key, fell_back = line, False
        elif line["fell_back"]:
            fell_back = True
        elif key and key["backend"] != "CPU":
            calls.add(KernelCall(line["kernel"], key["dtype"], fell_back))
    return calls


def find_fallbacks(device: str, dtype: str) -> dict[str, list[str]]:
    """Train and generate with a small model. Return, by dtype, the kernels left to the CPU."""
    child = subprocess.run(
        [sys.executable, "-m", __spec__.name, device, dtype],
        env=original_environment() | LOGGING,
        cwd=Path(__file__).parents[2],  # Python imports from there, so it must not be the user's.
        capture_output=True,
        text=True,
        errors="replace",
    )
    if child.returncode:
        raise ErnieKitError(f"A logged step ended with exit code {child.returncode}.")
    calls = parse_kernel_calls(child.stderr)
    if not calls:
        raise ErnieKitError("This Paddle build does not log its kernels.")
    fallbacks = sorted(call for call in calls if call.fell_back)
    dtypes = sorted({call.dtype for call in fallbacks})
    return {name: [call.kernel for call in fallbacks if call.dtype == name] for name in dtypes}


if __name__ == "__main__":
    runtime = Runtime(device=prepare_device(sys.argv[1]), compute_dtype=sys.argv[2])
    from erniekit.diagnostics.doctor import ProbeModel

    probe = ProbeModel(runtime)
    probe.step()
    probe.cached_logits()
