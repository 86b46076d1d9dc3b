"""Running a contender in its own process, and measuring it from outside."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ERNIEKIT = [sys.executable, "-m", "erniekit"]
PEER_PYTHON = HERE.parent / ".venv-peer/bin/python"
TRL = [PEER_PYTHON, HERE / "trl_peer.py"]


class Measured(NamedTuple):
    output: str
    seconds: float
    #: The largest resident set of any one process.
    peak_gb: float

    @property
    def reply(self):
        return json.loads(self.output.splitlines()[-1])


def measure(*command, watch=None):
    """`watch` is called with the process ten times a second."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        while not (ended := os.wait4(process.pid, os.WNOHANG if watch else 0))[0]:
            watch(psutil.Process(process.pid))
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if ended[1]:
            sys.exit(f"{command} failed:\n{errors.read()[-3000:]}")
        return Measured(output.read(), seconds, ended[2].ru_maxrss * 1024 / 1e9)


def head_of(file, rows, folder):
    head = Path(folder, Path(file).name)
    with open(file, "rb") as lines:
        head.write_bytes(b"".join(itertools.islice(lines, rows)))
    return head
