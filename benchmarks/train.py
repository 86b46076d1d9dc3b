"""Full tuning beside TRL, on files of one-answer chat rows. TRL's best way is sought on the first.

python benchmarks/train.py math.jsonl tutor.jsonl
"""

import tempfile
from functools import partial

import charts
from measure import FULL, MODEL, alternate, head_of, our_speed, parser_with, trl_ways


def main():
    parser = parser_with(__doc__, [1, 4])
    parser.add_argument("--rows", type=int, default=32, help="leading rows of each file")
    parser.add_argument("--chart", help="write this PNG")
    options, best, rates = parser.parse_args(), None, {}
    with tempfile.TemporaryDirectory() as folder:
        for file in options.files:
            data = head_of(file, options.rows, folder)
            common = "train", data, "--model", MODEL
            ways = trl_ways(common, options.precisions, options.batch_sizes)
            ours, ways = partial(our_speed, data, *FULL), {best: ways[best]} if best else ways
            best, own, theirs = alternate(file.stem, ours, ways, options.rounds)
            rates[file.stem] = {"erniekit": own[0], best: theirs[0]}
    if options.chart:
        charts.speed(options.chart, rates)


if __name__ == "__main__":
    main()
