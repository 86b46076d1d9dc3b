"""LoRA on the attention of a model of about 1B parameters beside TRL, on one-answer chat rows.

python benchmarks/lora.py tutor.jsonl --model allenai/OLMo-2-0425-1B-Instruct
"""

import tempfile
from functools import partial

from measure import ON_ATTENTION, alternate, head_of, our_speed, parser_with, trl_ways


def main():
    parser = parser_with(__doc__, [1, 2])
    parser.add_argument("--model", required=True)
    parser.add_argument("--rows", type=int, default=16, help="leading rows of each file")
    parser.add_argument("--experts", default="eager", help="TRL's way, such as grouped_mm")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for file in options.files:
            data = head_of(file, options.rows, folder)
            common = "train", data, "--model", options.model, "--experts", options.experts
            common += "--lora-rank", 8, "--lora-modules", ".*[qkvo]_proj"
            ways = trl_ways(common, options.precisions, options.batch_sizes)
            ours = partial(
                our_speed,
                data,
                f"model_name_or_path={options.model}",
                "attention_dropout=0",
                ON_ATTENTION,
            )
            alternate(file.stem, ours, ways, options.rounds)


if __name__ == "__main__":
    main()
