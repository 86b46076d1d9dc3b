"""`erniekit predict` beside `transformers`, both greedy and in one precision, on chat rows.

python benchmarks/predict.py math.jsonl tutor.jsonl
"""

import itertools
import json
import tempfile
from functools import partial

from measure import ERNIEKIT, HERE, MODEL, PEER_PYTHON, alternate, head_of, measure, parser_with


def compare(data, precision, options):
    answers = {}

    def ours():
        output = data.with_suffix(".answers.jsonl")
        given = "-o", output, "--max-new-tokens", options.max_new_tokens, "--device", "cpu"
        run = measure(
            *ERNIEKIT, "predict", MODEL, data, *given, f"compute_type={precision}", "--json"
        )
        answers["ours"] = [
            json.loads(row)["prediction"] for row in output.read_bytes().splitlines()
        ]
        return run.reply["rows"] / run.reply["seconds"], run.peak_gb

    def theirs(size):
        given = data, MODEL, precision, size, options.max_new_tokens
        run = measure(PEER_PYTHON, HERE / "transformers_peer.py", *given)
        answers["theirs"] = run.reply["answers"]
        return len(answers["theirs"]) / run.reply["seconds"], run.peak_gb

    ways = {f"transformers, batch {size}": partial(theirs, size) for size in options.batch_sizes}
    alternate(f"{data.stem} in {precision}", ours, ways, options.rounds)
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
