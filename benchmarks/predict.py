"""`erniekit predict` beside `transformers`, both greedy and in one precision, on chat rows.

python benchmarks/predict.py math.jsonl tutor.jsonl
"""

import itertools
import tempfile
from functools import partial

from measure import HERE, MODEL, PEER_PYTHON, alternate, head_of, measure, parser_with, predicted


def compare(data, precision, options):
    """Time both in turn on one file, and count the answers that are equal."""
    answers = {}

    def run_erniekit():
        answers["erniekit"], *figures = predicted(MODEL, data, options.max_new_tokens, precision)
        return figures

    def run_transformers(size):
        arguments = data, MODEL, precision, size, options.max_new_tokens
        run = measure(PEER_PYTHON, HERE / "transformers_peer.py", *arguments)
        answers["transformers"] = run.reply["answers"]
        return len(answers["transformers"]) / run.reply["seconds"], run.peak_gb

    peers = {
        f"transformers, batch {size}": partial(run_transformers, size)
        for size in options.batch_sizes
    }
    alternate(f"{data.stem} in {precision}", run_erniekit, peers, options.rounds)
    print(f"{sum(map(str.__eq__, *answers.values()))} of {options.rows} answers are equal")


def main():
    parser = parser_with(__doc__, [16, 32])
    parser.add_argument("--rows", type=int, default=32, help="leading rows of each file")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for precision, file in itertools.product(options.precisions, options.files):
            compare(head_of(file, options.rows, folder), precision, options)


if __name__ == "__main__":
    main()
