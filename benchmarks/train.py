"""Training beside TRL, on files of one-answer chat rows. TRL's best way is sought on the first.

python benchmarks/train.py math.jsonl tutor.jsonl
"""

import tempfile
from functools import partial

import charts
from measure import FULL, MODEL, alternate, head_of, our_speed, parser_with, trl_ways

#: The defaults. They choose this step for 256 rows, and would choose another for the leading ones.
DEFAULT_JOB = (f"model_name_or_path={MODEL}", "samples_per_step=4", "num_train_epochs=1")
FULL_PACKS = (f"model_name_or_path={MODEL}", "batch_size=1", "num_train_epochs=1")
DEFAULT_RANK = 16


def main():
    parser = parser_with(__doc__, [1, 4])
    parser.add_argument("--rows", type=int, default=32, help="leading rows of each file")
    parser.add_argument("--lora", action="store_true", help="the default job, and not full tuning")
    parser.add_argument("--chart", help="write this PNG")
    options, best, rates = parser.parse_args(), None, {}
    precision = f"compute_type={options.precisions[0]}"
    with tempfile.TemporaryDirectory() as folder:
        for file in options.files:
            data = head_of(file, options.rows, folder)
            common = "train", data, "--model", MODEL
            ours = partial(our_speed, data, *FULL, precision)
            if options.lora:
                common += "--lora-rank", DEFAULT_RANK
                ours = partial(our_speed, data, precision, common=DEFAULT_JOB)
            ways = trl_ways(common, options.precisions, options.batch_sizes)
            ways = {best: ways[best]} if best else ways
            best, own, theirs = alternate(file.stem, ours, ways, options.rounds)
            if options.lora:
                rate, peak = our_speed(data, precision, common=FULL_PACKS)
                print(f"{file.stem}, erniekit with full packs: {rate:.3f} rows/s, {peak:.2f} GB")
            rates[file.stem] = {"erniekit": own[0], best: theirs[0]}
    if options.chart:
        charts.speed(options.chart, rates)


if __name__ == "__main__":
    main()
