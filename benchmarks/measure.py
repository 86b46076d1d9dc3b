"""Running a contender in its own process, and measuring it from outside."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ERNIEKIT = [sys.executable, "-m", "erniekit"]
PEER_PYTHON = HERE.parent / ".venv-peer/bin/python"
TRL = [PEER_PYTHON, HERE / "trl_peer.py"]
FULL = (f"model_name_or_path={MODEL}", "fine_tuning=Full")
#: What the peer trains with, in place of the defaults that a run would choose.
AS_THE_PEER = (
    *("batch_size=1", "num_train_epochs=1", "learning_rate=5e-5", "lr_scheduler_type=linear"),
    *("lora_rank=8", "eval_metrics=none"),
)
ON_ATTENTION = "lora_target_modules=q_proj,k_proj,v_proj,o_proj"
#: Holds both sides' oneDNN and MKL, and PyTorch's own kernels, to what an older processor has.
AVX2_ALONE = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_DEBUG_CPU_TYPE": "5",
}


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
    is_held_back = os.getenv("ONEDNN_MAX_CPU_ISA") == AVX2_ALONE["ONEDNN_MAX_CPU_ISA"]
    has_bfloat16 = "_bf16" in Path("/proc/cpuinfo").read_text() and not is_held_back
    return ["bfloat16"] * has_bfloat16 + ["float32"]


def alternate(name, ours, ways, rounds):
    """Ours, each of the peer's ways, ours, and then for more rounds its fastest and ours in turn.

    Each of these gives rows a second and GB. Returns the fastest way, and both sides' medians.
    """

    def noted(who, run):
        rate, peak = run()
        print(f"{name}, {who}: {rate:.3f} rows/s, {peak:.2f} GB", flush=True)
        return rate, peak

    own = [noted("erniekit", ours)]
    tried = {way: noted(way, run) for way, run in ways.items()}
    best = max(tried, key=tried.get)
    theirs = [tried[best]]
    own.append(noted("erniekit", ours))
    for _ in range(rounds - 1):
        theirs.append(noted(best, ways[best]))
        own.append(noted("erniekit", ours))
    own, theirs = ([*map(statistics.median, zip(*runs))] for runs in (own, theirs))
    print(
        f"MEDIANS {name}: erniekit {own[0]:.3f} rows/s in {own[1]:.2f} GB; {best} {theirs[0]:.3f} "
        f"in {theirs[1]:.2f} GB; {own[0] / theirs[0]:.2f} times as fast",
        flush=True,
    )
    return best, own, theirs


def trl_ways(common, own_precisions, batch_sizes):
    """Each precision at the first batch size, and the first precision at the others."""
    pairs = [(one, batch_sizes[0]) for one in own_precisions]
    pairs += [(own_precisions[0], size) for size in batch_sizes[1:]]
    return {
        f"TRL in {one}, batch {size}": partial(
            their_speed, *common, "--precision", one, "--batch-size", size
        )
        for one, size in pairs
    }


def parser_with(description, batch_sizes):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="runs of the peer's fastest way")
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=batch_sizes, help="the peer's"
    )
    parser.add_argument(
        "--precisions", nargs="+", default=precisions(), help="the peer's; ours is the first"
    )
    return parser


def trained(data, *settings, common=AS_THE_PEER):
    """Train, and return the measurement and the lines of metrics.jsonl."""
    with tempfile.TemporaryDirectory() as out:
        given = (f"train_dataset_path={data}", f"output_dir={out}", "device=cpu")
        run = measure(*ERNIEKIT, "train", *given, "save_strategy=no", *common, *settings)
        return run, list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))


def our_speed(data, *settings, common=AS_THE_PEER):
    """Rows a second over all steps, without loading and saving; and peak memory."""
    run, steps = trained(data, *settings, common=common)
    return sum(s["samples"] for s in steps) / sum(s["seconds"] for s in steps), run.peak_gb


def predicted(model, data, max_new_tokens, compute_type):
    """Return `predict`'s answers, its rows a second without loading the model, and peak memory."""
    output = data.with_suffix(".answers.jsonl")
    arguments = "-o", output, "--max-new-tokens", max_new_tokens, "--device", "cpu", "--json"
    run = measure(*ERNIEKIT, "predict", model, data, *arguments, f"compute_type={compute_type}")
    answers = [json.loads(row)["prediction"] for row in output.read_bytes().splitlines()]
    return answers, run.reply["rows"] / run.reply["seconds"], run.peak_gb


def their_speed(*arguments):
    run = measure(*TRL, *arguments)
    return run.reply["rows_per_second"], run.peak_gb
