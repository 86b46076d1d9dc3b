"""This processor's limits, and the operations that the benchmarks' rows need.

python benchmarks/limits.py math.jsonl tutor.jsonl
"""

import argparse
import ctypes
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from measure import HERE, MODEL, head_of

from erniekit import SFTReader
from erniekit.data.batching.forest import flatten
from erniekit.data.batching.loader import Position


def best_rate(function, count, values):
    function.restype = ctypes.c_double
    rates = []
    for _ in range(10):
        start = time.perf_counter()
        amount = function(ctypes.c_long(count), ctypes.c_void_p(values.ctypes.data))
        rates.append(amount / (time.perf_counter() - start) / 1e9)
    return max(rates)


def print_limits(folder):
    built = Path(folder, "limits.so")
    flags = "-O2", "-march=native", "-fopenmp", "-shared", "-fPIC"
    subprocess.run(["gcc", *flags, HERE / "limits.c", "-o", built], check=True)
    library, values = ctypes.CDLL(str(built)), np.full(1 << 28, 0.5, np.float32)
    print(f"float32: {best_rate(library.multiply_and_add, 10**8, values):.0f} GFLOP/s")
    if in_bfloat16 := getattr(library, "multiply_and_add_bfloat16", None):
        print(f"bfloat16: {best_rate(in_bfloat16, 10**8, values):.0f} GFLOP/s")
    print(f"Reading memory: {best_rate(library.read_memory, len(values), values):.1f} GB/s")


def forward_gflop(data, config, **step):
    """Return the GFLOP of the forward passes: in the layers' weights, the head and attention."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    weights = layers * hidden * (2 * hidden + 2 * keys + 3 * config["intermediate_size"])
    totals = np.zeros(3)
    for batch in SFTReader(data, MODEL, **step)._loader.batches(Position()):
        flat = flatten(batch.forest)
        pairs = (flat.positions + 1).sum()
        head = len(flat.labels) * hidden * config["vocab_size"]
        totals += len(flat.ids) * weights, head, 2 * pairs * hidden * layers
    return 2 * totals / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rows", type=int, default=32, help="leading rows of each file")
    options = parser.parse_args()
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    with tempfile.TemporaryDirectory() as folder:
        print_limits(folder)
        for file in options.files:
            data = head_of(file, options.rows, folder)
            for step in ({"batch_size": 1}, {"samples_per_step": 4}):
                layers, head, attention = forward_gflop(data, config, **step) / options.rows
                print(
                    f"{file.stem}, {step}: {layers:.1f}, {head:.1f} and {attention:.1f} GFLOP a row"
                )


if __name__ == "__main__":
    main()
