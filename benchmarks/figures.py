"""Measure what the docs state, data included: make figures

Each part's output is kept in FOLDER/PART.txt, and a part that has one is not run again.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

from measure import AVX2_ALONE, HERE, MODEL, precisions
from workloads import write_workloads

#: A built copy of llama.cpp's source. Its part is left out without one.
LLAMA_CPP = os.getenv("LLAMA_CPP")
#: Part -> Python's arguments. {data} is the folder of the workloads.
PARTS = {
    "limits": "benchmarks/limits.py {data}/math.jsonl {data}/tutor.jsonl",
    "lora": "benchmarks/train.py {data}/math.jsonl {data}/tutor.jsonl --rounds {rounds} --lora "
    "--chart {data}/speed.png",
    "train": "benchmarks/train.py {data}/math.jsonl {data}/tutor.jsonl --rounds {rounds}",
    "lora-float32": "benchmarks/train.py {data}/math.jsonl {data}/tutor.jsonl --rounds {rounds} "
    "--lora --precisions float32 --batch-sizes 1",
    "train-float32": "benchmarks/train.py {data}/math.jsonl {data}/tutor.jsonl --rounds {rounds} "
    "--precisions float32 --batch-sizes 1",
    "train-avx2": "benchmarks/train.py {data}/math.jsonl {data}/tutor.jsonl --rounds {rounds} "
    "--batch-sizes 1",
    "quality": "benchmarks/quality.py {data}/math.jsonl {data}/math-eval.jsonl",
    "predict": "benchmarks/predict.py {data}/math.jsonl {data}/tutor.jsonl --rounds {rounds}",
    "llama-cpp": "benchmarks/llama_cpp.py {data}/math.jsonl {data}/tutor.jsonl --rounds {rounds} "
    "--llama-cpp {llama_cpp}",
    "predict-scale": "benchmarks/predict_scale.py",
    "decoding": "benchmarks/decoding.py",
    "prepare": "benchmarks/prepare.py {data}/corpus.jsonl --rounds {rounds}",
    "plan": "benchmarks/plan.py",
    **{
        f"sharing-{name}": f"-m erniekit prepare {{data}}/{name}.jsonl --tokenizer {MODEL} "
        "batch_size=1"
        for name in ("math", "tutor")
    },
    "vision": "benchmarks/vision.py {data}/extract.jsonl {data}/fields.jsonl --rounds {rounds} "
    "--precisions {precision} --batch-sizes 2",
    "moe": "benchmarks/lora.py {data}/tutor.jsonl --rounds {rounds} "
    "--precisions {precision} --batch-sizes 1 --model ibm-granite/granite-3.1-1b-a400m-instruct",
    "olmo": "benchmarks/lora.py {data}/tutor.jsonl --rounds {rounds} "
    "--precisions {precision} --batch-sizes 1 --model allenai/OLMo-2-0425-1B-Instruct --rows 8",
    "qwen3_5": "benchmarks/qwen3_5.py {data}/math.jsonl",
    "quantised": "benchmarks/quantised.py {data}/math.jsonl {data}/math-eval.jsonl {data}/360M",
    "grpo": "benchmarks/grpo.py speed",
    "grpo-learning": "benchmarks/grpo.py learning",
    "grpo-learning-lora": "benchmarks/grpo.py learning fine_tuning=LoRA",
    "memory": "-m pytest -q -rP tests/real_estimates.py tests/real_loading.py",
    "estimate": f"-m erniekit estimate model_name_or_path={MODEL} fine_tuning=Full device=cpu "
    "batch_size=1 train_dataset_path={data}/math.jsonl",
    "calls": "benchmarks/calls.py",
    "ui": "benchmarks/ui.py {data}/corpus.jsonl {data}/math.jsonl",
    "defaults": "benchmarks/defaults.py {data}",
    "intents": f"-m erniekit train model_name_or_path={MODEL} output_dir={{data}}/intents "
    "train_dataset_path=examples/data/intents-train.csv "
    "eval_dataset_path=examples/data/intents-eval.csv",
    "tickets": "-m erniekit train configs/sft.yaml output_dir={data}/tickets",
    "draw-receipts": "examples/draw_receipts.py output/receipts",
    "receipts": "-m erniekit train configs/vision.yaml output_dir={data}/receipts",
}


def run_part(name, folder, rounds):
    given = {"data": folder, "rounds": rounds, "precision": precisions()[0]}
    given["llama_cpp"] = LLAMA_CPP
    command = [sys.executable, *(word.format(**given) for word in shlex.split(PARTS[name]))]
    environment = os.environ | (AVX2_ALONE if name.endswith("avx2") else {})
    unfinished = folder / f"{name}.partial"
    with unfinished.open("w") as output:
        ended = subprocess.run(
            command, cwd=HERE.parent, env=environment, stdout=output, stderr=output
        )
    if ended.returncode:
        sys.exit(f"{name} failed: see {unfinished}.")
    unfinished.rename(folder / f"{name}.txt")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--folder", type=Path, default="output/figures")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each peer's fastest way")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"There is no part {min(unknown)}.")
    write_workloads(folder := options.folder.resolve())
    every = list(PARTS)
    if "bfloat16" not in precisions():  # `lora` and `train` are then in float32 already.
        every = [name for name in every if not name.endswith(("float32", "avx2"))]
    if not LLAMA_CPP:
        if "llama-cpp" in options.parts:
            parser.error("Set LLAMA_CPP to the folder of llama.cpp's source, built in its build/.")
        every.remove("llama-cpp")
    for name in options.parts or every:
        print(f"\n{name}:", flush=True)
        if not (folder / f"{name}.txt").exists():
            run_part(name, folder, options.rounds)
        print((folder / f"{name}.txt").read_text(), end="", flush=True)


if __name__ == "__main__":
    main()
