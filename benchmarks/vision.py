"""LoRA on a vision model's attention beside TRL, on one-answer rows with one picture each.

python benchmarks/vision.py fields.jsonl extract.jsonl
"""

import argparse
import itertools
import json
import statistics
import tempfile
from pathlib import Path

from measure import ERNIEKIT, TRL, measure

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SETTINGS = ("lora_target_modules=q_proj,k_proj,v_proj,o_proj", "max_pixels=262144", "device=cpu")


def ours(data):
    with tempfile.TemporaryDirectory() as out:
        given = (f"model_name_or_path={MODEL}", f"train_dataset_path={data}", f"output_dir={out}")
        run = measure(*ERNIEKIT, "train", *given, *SETTINGS, "save_strategy=no")
        steps = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
    return sum(s["samples"] for s in steps) / sum(s["seconds"] for s in steps), run.peak_gb


def theirs(data, precision, batch_size):
    run = measure(
        *TRL, "vision", data, "--model", MODEL, "--precision", precision, "--batch-size", batch_size
    )
    return run.reply["rows_per_second"], run.peak_gb


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8], help="TRL's")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    precisions = ["float32"] + ["bfloat16"] * ("bf16" in Path("/proc/cpuinfo").read_text())
    for file in options.files:
        ways = {way: [] for way in [(), *itertools.product(precisions, options.batch_sizes)]}
        for _, way in itertools.product(range(options.repeats), ways):
            ways[way].append(result := theirs(file, *way) if way else ours(file))
            print(f"{file}, {name_of(way)}: {result[0]:.3f} rows/s, {result[1]:.1f} GB", flush=True)
        medians = {way: statistics.median(rate for rate, _ in runs) for way, runs in ways.items()}
        own = medians.pop(())
        best = max(medians, key=medians.get)
        print(
            f"median {file}: {own:.3f} rows/s, and {medians[best]:.3f} for {name_of(best)}; "
            f"ours {own / medians[best]:.2f}x",
            flush=True,
        )


def name_of(way):
    return "TRL in {}, batch {}".format(*way) if way else "erniekit"


if __name__ == "__main__":
    main()
