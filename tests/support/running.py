"""Running the command line, in this process or in real ones."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import safetensors.numpy
import yaml

ROOT = Path(__file__).parents[2]
ERNIEKIT = [sys.executable, "-m", "erniekit"]
#: Undoes what the suite sets for itself.
AS_A_USER = {"OMP_NUM_THREADS": "2", "ONEDNN_MAX_CPU_ISA": "DEFAULT"}
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print("", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_EACH_COMMAND = """
import json
from erniekit.cli.main import main
from erniekit.device import import_paddle

import_paddle()
from erniekit.evaluation import evaluator
from erniekit.diagnostics import memory_estimate as estimate
from erniekit.ops import fused, reference
from erniekit.training.parallel import data_parallel
from erniekit.utils.process import exit_process

evaluator.SAMPLE_TOKENS = 3  # The plug-in is slow at generating.
# Ranks then differ in how many chunks their heads have.
reference.CHUNK_LOGITS, fused.FusedOps.min_chunk_labels = 1, 24
# As in a real model, most gradients are then too large to be sent together.
data_parallel.STAGE_2_BUCKET = estimate.STAGE_2_BUCKET = 1500
exec(BEFORE)
for words in json.load(open("commands.json")):
    assert main(words) == 0, words
    exec(AFTER_EACH)
exit_process(0)  # As every entry point does, since a rank may crash in Paddle's teardown.
"""


def write_config(path, **settings):
    plain = {k: str(v) if isinstance(v, Path) else v for k, v in settings.items()}
    path.write_text(yaml.safe_dump(plain))
    return path


def start(*words, command=ERNIEKIT, cwd=None, stdin=subprocess.DEVNULL, **environment):
    return subprocess.Popen(
        [*command, *map(str, words)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        cwd=cwd,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, exit_code=0, timeout=1200):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == exit_code, output
    assert "Traceback" not in output, output
    return output


def run(*words, exit_code=0, **options):
    return finish(start(*words, **options), exit_code)


def peak_of(*words, command=ERNIEKIT, **options):
    """The largest resident set of a command or of any of its children, in bytes.

    A child starts with its parent's peak, so a small process stands between it and the tests.
    """
    output = run(*command, *words, command=[sys.executable, "-c", _PEAK], **options)
    return int(output.split()[-1]) * 1024


def run_all(commands, ranks=1, *, cwd, before="", after_each="", **environment):
    """Runs many command lines in one start of that many processes, since starting is slow."""
    (cwd / "commands.json").write_text(json.dumps(commands, default=str))
    (cwd / "each.py").write_text(f"BEFORE, AFTER_EACH = {before, after_each}{_EACH_COMMAND}")
    launcher = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", ranks]
    words = [*launcher * (ranks > 1), "each.py"]
    return run(*words, command=[sys.executable], cwd=cwd, **environment)


def wait_for(condition, process, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def metrics(output_dir, key="loss"):
    lines = map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[key]) for line in lines if key in line]


def assert_same_curve(first, second, key="loss", tolerance=1e-4):
    assert len(metrics(first, key)) > 1
    np.testing.assert_allclose(metrics(first, key), metrics(second, key), rtol=0, atol=tolerance)


def result_arrays(output_dir):
    [file] = [*output_dir.glob("model/*.safetensors"), *output_dir.glob("adapter/*.safetensors")]
    return safetensors.numpy.load_file(file)


def result_bytes(output_dir):
    return {name: array.tobytes() for name, array in result_arrays(output_dir).items()}


def assert_same_run(first, second, tolerance=1e-4):
    """In its losses and its final weights."""
    assert_same_curve(first, second, "loss", tolerance)
    assert_same_curve(first, second, "eval_loss", tolerance)
    ours, theirs = result_arrays(first), result_arrays(second)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], 0, tolerance, err_msg=name)


def rewind(out, step):
    """Make a finished run look as if it had been killed after that step's checkpoint."""
    for path in out.iterdir():
        later = path.name.startswith("checkpoint-") and int(path.name.split("-")[1]) > step
        if later or path.name in ("model", "adapter", "last-step"):
            shutil.rmtree(path)
