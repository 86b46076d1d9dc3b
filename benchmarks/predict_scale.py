"""The cost of a row in `erniekit predict`, for a short file and for a long one.

python benchmarks/predict_scale.py
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from measure import MODEL, predicted


def write_prompts(path, count):
    """Rows of one length in tokens, since the model's tokenizer takes digits one by one."""
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            question = {"role": "user", "content": str(draw.randrange(10**11, 10**12))}
            print(json.dumps({"messages": [question]}), file=file)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--max-new-tokens", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for count in options.rows:
            data = write_prompts(Path(folder, f"{count}.jsonl"), count)
            _, rate, peak = predicted(options.model, data, options.max_new_tokens, "fp32")
            print(f"{count:,} rows: {1000 / rate:.1f} ms a row, {peak:.3f} GB", flush=True)


if __name__ == "__main__":
    main()
