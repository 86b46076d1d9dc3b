"""Running a contender in its own process, and measuring it from outside."""

import itertools
import json
import os
import statistics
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
ON_ATTENTION = "lora_target_modules=q_proj,k_proj,v_proj,o_proj"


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


def precisions():
    """Without the instructions, PyTorch's bfloat16 is tens of times slower than its float32."""
    return ["float32"] + ["bfloat16"] * ("bf16" in Path("/proc/cpuinfo").read_text())


def compare(data, settings, ways, repeats):
    """Our training with these settings, in turn with TRL's under each list of arguments."""
    runs = {way: [] for way in [(), *(tuple(map(str, way)) for way in ways)]}
    names = {way: " ".join(("TRL", *way[4:])) if way else "erniekit" for way in runs}
    for _, way in itertools.product(range(repeats), runs):
        runs[way].append(result := their_speed(*way) if way else our_speed(data, *settings))
        print(f"{data}, {names[way]}: {result[0]:.4f} rows/s, {result[1]:.1f} GB", flush=True)
    medians = {way: statistics.median(rate for rate, _ in own) for way, own in runs.items()}
    ours = medians.pop(())
    best = max(medians, key=medians.get)
    print(
        f"median {data}: {ours:.4f} rows/s, and {medians[best]:.4f} for {names[best]}; "
        f"ours {ours / medians[best]:.2f}x",
        flush=True,
    )


def trained(data, *settings):
    """Train, and return the measurement and the lines of metrics.jsonl."""
    with tempfile.TemporaryDirectory() as out:
        given = (f"train_dataset_path={data}", f"output_dir={out}", "device=cpu")
        run = measure(*ERNIEKIT, "train", *given, "save_strategy=no", *settings)
        return run, list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))


def our_speed(data, *settings):
    """Rows a second over all steps, without loading and saving; and peak memory."""
    run, steps = trained(data, *settings)
    return sum(s["samples"] for s in steps) / sum(s["seconds"] for s in steps), run.peak_gb


def their_speed(*arguments):
    run = measure(*TRL, *arguments)
    return run.reply["rows_per_second"], run.peak_gb
