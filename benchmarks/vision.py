"""LoRA on a vision model's attention beside TRL, on one-answer rows with one picture each.

python benchmarks/vision.py fields.jsonl extract.jsonl
"""

import argparse
import itertools

from measure import ON_ATTENTION, compare, precisions

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SETTINGS = (f"model_name_or_path={MODEL}", ON_ATTENTION, "max_pixels=262144")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8], help="TRL's")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for file in options.files:
        ways = [
            ["vision", file, "--model", MODEL, "--precision", precision, "--batch-size", size]
            for precision, size in itertools.product(precisions(), options.batch_sizes)
        ]
        compare(file, SETTINGS, ways, options.repeats)


if __name__ == "__main__":
    main()
