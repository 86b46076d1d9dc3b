"""The held-out loss of full tuning in each precision, and TRL's, after the same rows.

python benchmarks/quality.py math.jsonl math-eval.jsonl
"""

import argparse
import tempfile

from measure import FULL, MODEL, TRL, head_of, measure, precisions, trained


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file")
    parser.add_argument("held_out")
    parser.add_argument("--rows", type=int, default=64, help="leading rows of the file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data, held_out = head_of(options.file, options.rows, folder), options.held_out
        for one in precisions():
            _, lines = trained(data, *FULL, f"eval_dataset_path={held_out}", f"compute_type={one}")
            before, after = (line["eval_loss"] for line in lines if "eval_loss" in line)
            print(f"erniekit in {one}: {before:.4f} to {after:.4f}", flush=True)
        # As many steps as ours, since the rate and the schedule are the same.
        rows_per_step = -(-options.rows // sum("loss" in line for line in lines))
        given = "--model", MODEL, "--eval-data", held_out, "--rows-per-step", rows_per_step
        print(f"TRL in float32: to {measure(*TRL, 'train', data, *given).reply['loss']:.4f}")


if __name__ == "__main__":
    main()
