"""`erniekit predict` beside `transformers`, both greedy and in float32, on files of chat rows.

python benchmarks/predict.py math.jsonl tutor.jsonl
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from measure import ERNIEKIT, HERE, MODEL, PEER_PYTHON, head_of, measure


def ours(data, options):
    output = data.with_suffix(".answers.jsonl")
    limit = ["--max-new-tokens", options.max_new_tokens]
    run = measure(
        *ERNIEKIT, "predict", MODEL, data, "-o", output, "--device", "cpu", *limit, "--json"
    )
    answers = [json.loads(line)["prediction"] for line in output.read_bytes().splitlines()]
    return run.reply["seconds"], run.peak_gb, answers


def theirs(data, batch_size, options):
    script = HERE / "transformers_peer.py"
    run = measure(PEER_PYTHON, script, data, MODEL, batch_size, options.max_new_tokens)
    return run.reply["seconds"], run.peak_gb, run.reply["answers"]


def compare(data, options):
    trials = {size: theirs(data, size, options)[0] for size in options.batch_sizes}
    print(f"{data.stem}, seconds of transformers by batch size: {trials}", flush=True)
    best = min(trials, key=trials.get)
    runs = [(ours(data, options), theirs(data, best, options)) for _ in range(options.repeats)]
    rates = []
    for name, results in zip(("erniekit", f"transformers, batch {best}"), zip(*runs)):
        seconds, peaks, answers = zip(*results)
        rates.append(len(answers[0]) / statistics.median(seconds))
        print(f"{data.stem}, {name}: {rates[-1]:.2f} rows/s, {statistics.median(peaks):.1f} GB")
    same = [own == other for own, other in zip(*(answers for _, _, answers in runs[0]))]
    print(f"{data.stem}: {rates[0] / rates[1]:.2f}x; {sum(same)} of {len(same)} answers are equal")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rows", type=int, default=32, help="leading rows of each file")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for file in options.files:
            compare(head_of(file, options.rows, folder), options)


if __name__ == "__main__":
    main()
