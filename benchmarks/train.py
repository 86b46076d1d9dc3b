"""Full tuning beside TRL and stock PaddleNLP, on files of one-answer chat rows.

python benchmarks/train.py speed math.jsonl tutor.jsonl
python benchmarks/train.py quality math.jsonl math-eval.jsonl
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import charts
from measure import HERE, MODEL, TRL, head_of, measure, our_speed, precisions, their_speed, trained

CONTENDERS = ("erniekit", "TRL bfloat16", "TRL float32", "PaddleNLP stock")
FULL = (f"model_name_or_path={MODEL}", "fine_tuning=Full")


def speed_of(contender, data):
    if contender == "erniekit":
        return our_speed(data, *FULL)
    if contender.startswith("TRL"):
        return their_speed("train", data, "--model", MODEL, "--precision", contender.split()[1])
    run = measure(sys.executable, HERE / "stock_peer.py", data, MODEL)
    return run.reply["rows_per_second"], run.peak_gb


def speed(options, folder):
    names = [name for name in CONTENDERS if "bfloat16" in precisions() or "bfloat16" not in name]
    runs = {Path(file).stem: {name: [] for name in names} for file in options.files}
    for repeat, file, name in itertools.product(range(options.repeats), options.files, names):
        if name == "PaddleNLP stock" and repeat:  # Only a baseline, and the slowest.
            continue
        head = head_of(file, options.rows, folder)
        runs[head.stem][name].append(result := speed_of(name, head))
        print(f"{head.stem}, {name}: {result[0]:.3f} rows/s, {result[1]:.1f} GB", flush=True)
    medians = {
        workload: {name: list(map(statistics.median, zip(*own))) for name, own in results.items()}
        for workload, results in runs.items()
    }
    for workload, results in medians.items():
        for name, (rate, memory) in results.items():
            ratio = results["erniekit"][0] / rate
            print(
                f"median {workload}, {name}: {rate:.3f} rows/s, {memory:.1f} GB; ours {ratio:.2f}x"
            )
    if options.chart:
        charts.speed(options.chart, medians)


def quality(options, folder):
    data, held_out = head_of(options.files[0], options.rows, folder), options.files[1]
    _, lines = trained(
        data, *FULL, f"eval_dataset_path={held_out}", f"eval_steps={options.eval_steps}"
    )
    steps = [line for line in lines if "loss" in line]
    seen = [0, *itertools.accumulate(step["samples"] for step in steps)]
    curves = {"erniekit": [[seen[e["step"]], e["eval_loss"]] for e in lines if "eval_loss" in e]}
    shape = ["--rows-per-step", round(seen[-1] / len(steps)), "--eval-steps", options.eval_steps]
    peer = measure(*TRL, "train", data, "--model", MODEL, "--eval-data", held_out, *shape)
    curves["TRL float32"] = peer.reply["curve"]
    print(json.dumps(curves))
    if options.chart:
        charts.quality(options.chart, curves)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=("speed", "quality"))
    parser.add_argument("files", nargs="+")
    parser.add_argument("--rows", type=int, default=32, help="leading rows of each training file")
    parser.add_argument("--eval-steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", help="write this PNG")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"speed": speed, "quality": quality}[options.job](options, folder)


if __name__ == "__main__":
    main()
