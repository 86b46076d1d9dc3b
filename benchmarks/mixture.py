"""LoRA on the attention of a mixture of experts beside TRL, on one-answer chat rows.

python benchmarks/mixture.py tutor.jsonl
"""

import argparse
import itertools
import tempfile

from measure import ON_ATTENTION, compare, head_of, precisions

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, default=32, help="leading rows of the file")
    parser.add_argument("--experts", nargs="+", default=["eager", "grouped_mm"], help="TRL's ways")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2], help="TRL's")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = head_of(options.file, options.rows, folder)
        ways = [
            [
                "train",
                data,
                "--model",
                MODEL,
                "--precision",
                p,
                "--experts",
                e,
                "--batch-size",
                size,
            ]
            for p, e, size in itertools.product(precisions(), options.experts, options.batch_sizes)
        ]
        compare(data, [f"model_name_or_path={MODEL}", ON_ATTENTION], ways, options.repeats)


if __name__ == "__main__":
    main()
