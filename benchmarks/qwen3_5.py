"""Full tuning beside TRL of a model in Qwen3.5-0.8B's shape, with random weights.

python benchmarks/qwen3_5.py math.jsonl

It needs 16 GB. The rows are one-answer chats, in the tokens of the other benchmarks' model.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

from measure import (
    MODEL,
    TRL,
    alternate,
    head_of,
    measure,
    our_speed,
    parser_with,
    precisions,
    trl_ways,
)

#: The decoder of Qwen3.5-0.8B.
SHAPE = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


def main():
    parser = parser_with(__doc__, [1])
    parser.set_defaults(rounds=1, precisions=precisions()[:1])
    parser.add_argument("--rows", type=int, default=4, help="leading rows of each file")
    parser.add_argument("--shape", type=json.loads, default={}, help="JSON that replaces sizes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, shape = Path(folder, "model"), json.dumps(SHAPE | options.shape)
        measure(*TRL, "random", model, "--model", MODEL, "--settings", shape)
        for file in options.files:
            data = head_of(file, options.rows, folder)
            common = "train", data, "--model", model, "--rows-per-step", min(8, options.rows)
            ways = trl_ways(common, options.precisions, options.batch_sizes)
            ours = partial(our_speed, data, f"model_name_or_path={model}", "fine_tuning=Full")
            alternate(file.stem, ours, ways, options.rounds)


if __name__ == "__main__":
    main()
