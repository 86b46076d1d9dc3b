"""`erniekit estimate` beside the peak that training really reaches on the CPU, and a load's peak.

python benchmarks/memory.py [key=value ...]
"""

import sys
import tempfile

from measure import ERNIEKIT, HERE, measure

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]


def estimated_and_measured(model, *settings):
    """In bytes. The run evaluates, saves a checkpoint and writes its result."""
    with tempfile.TemporaryDirectory() as folder:
        words = [HERE.parent / "configs/sft.yaml", "device=cpu", f"model_name_or_path={model}"]
        words += ["max_steps=3", "save_steps=2", f"output_dir={folder}/out", *settings]
        estimate = measure(*ERNIEKIT, "estimate", *words, "--json").reply["peak_bytes"]
        return estimate, measure(*ERNIEKIT, "train", *words).peak_gb * 1e9


if __name__ == "__main__":
    for model in MODELS:
        for tuning in ("Full", "LoRA"):
            estimate, peak = estimated_and_measured(model, f"fine_tuning={tuning}", *sys.argv[1:])
            print(
                f"{model} {tuning}: {estimate / 1e9:.2f} GB for {peak / 1e9:.2f} GB, {estimate / peak - 1:+.0%}",
                flush=True,
            )
