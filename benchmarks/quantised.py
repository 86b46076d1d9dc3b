"""LoRA on quantised weights beside plain LoRA: the projections' bytes, and the held-out loss.

python benchmarks/quantised.py math.jsonl math-eval.jsonl output/quantised
"""

import argparse
import json
from pathlib import Path

from measure import ERNIEKIT, measure

from erniekit.config.runtime import Runtime
from erniekit.device import select_device

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SETTINGS = ["fine_tuning=LoRA", "lora_rank=16", "max_seq_len=1024", "learning_rate=5e-4"]
SETTINGS += ["batch_size=1", "lr_scheduler_type=linear", "eval_metrics=none"]


def share_of_bfloat16(kind):
    """Of the tensors that a loaded model really holds."""
    select_device("cpu")
    from erniekit.checkpoint.model_files import ModelFiles
    from erniekit.checkpoint.tuned_model import load_tuned

    runtime = Runtime(device="cpu", quantisation=kind)
    weights = load_tuned(ModelFiles(MODEL), None, runtime).projections()
    assert not any(weight._is_initialized() for weight in weights)
    held = sum(t.numpy().nbytes for w in weights for t in (w.packed.codes, w.packed.scales))
    return held / sum(2 * int(weight.size) for weight in weights)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows")
    parser.add_argument("held_out")
    parser.add_argument("folder", type=Path, help="for the runs; finished ones are not run again")
    options = parser.parse_args()
    data = [f"train_dataset_path={options.rows}", f"eval_dataset_path={options.held_out}"]
    for name, kind in (("plain", None), ("wint8", "wint8"), ("nf4", "nf4")):
        out = options.folder / name
        own = [f"model_name_or_path={MODEL}", f"output_dir={out}", f"compute_type={kind or 'auto'}"]
        measure(*ERNIEKIT, "train", *data, *SETTINGS, *own, "device=cpu")
        lines = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
        before, after = (line["eval_loss"] for line in lines if "eval_loss" in line)
        peak = max(line.get("peak_memory_gib", 0) for line in lines)
        share = f", {share_of_bfloat16(kind):.3f} of bfloat16's bytes" if kind else ""
        print(f"{name}: loss {before:.4f} to {after:.4f}, peak {peak:.2f} GiB{share}", flush=True)


if __name__ == "__main__":
    main()
