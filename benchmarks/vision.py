"""LoRA on a vision model's attention beside TRL, on one-answer rows with one image each.

python benchmarks/vision.py fields.jsonl extract.jsonl
"""

from functools import partial

from measure import ON_ATTENTION, alternate, our_speed, parser_with, trl_ways

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SETTINGS = (f"model_name_or_path={MODEL}", ON_ATTENTION, "max_pixels=262144")
#: As many rows in a step as TRL has.
STEP = "samples_per_step=8"


def main():
    options, best = parser_with(__doc__, [2, 1, 4]).parse_args(), None
    for file in options.files:
        ways = trl_ways(("vision", file, "--model", MODEL), options.precisions, options.batch_sizes)
        ways = {best: ways[best]} if best else ways
        ours = partial(our_speed, file, *SETTINGS, STEP, f"compute_type={options.precisions[0]}")
        best, *_ = alternate(file.stem, ours, ways, options.rounds)


if __name__ == "__main__":
    main()
