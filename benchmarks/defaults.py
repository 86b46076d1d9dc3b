"""The sweep behind the default rate, schedule, rank and length: make figures FIGURES=defaults

Each setting is varied alone, around one recipe. Results are kept in FOLDER/defaults/, and a run
that has one is not made again.
"""

import argparse
import csv
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from measure import ERNIEKIT, HERE, measure
from workloads import instructions

EXAMPLES = HERE.parent / "examples/data"
MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
#: Every setting that has a chosen default is stated, so the table does not follow the defaults.
RECIPE = {
    "samples_per_step": 8,
    "num_train_epochs": 3,
    "lora_rank": 16,
    "lr_scheduler_type": "linear",
    "warmup_ratio": 0.1,
    "compute_type": "fp32",
}


class Task(NamedTuple):
    #: The figures that are shown.
    shown: tuple[str, ...]
    settings: dict


TASKS = {
    "classes": Task(("exact_match", "loss"), {"eval_metrics": "exact_match", "max_new_tokens": 8}),
    "json": Task(("json_fields", "loss"), {"eval_metrics": "json_fields", "max_new_tokens": 48}),
    "text": Task(("loss",), {}),
    "dpo": Task(("loss", "token_accuracy"), {"stage": "DPO"}),
    "kto": Task(("loss", "token_accuracy"), {"stage": "KTO"}),
    "pt": Task(("loss",), {"stage": "PT"}),
}
SFT, OTHER_STAGES = ("classes", "json", "text"), ("dpo", "kto", "pt")

#: The model's size, `fine_tuning`, `learning_rate`, what else differs from RECIPE, and the tasks.
SWEEP = [
    ("135M", "LoRA", 5e-5, {}, ("classes", *OTHER_STAGES)),
    ("135M", "LoRA", 3e-4, {}, SFT + OTHER_STAGES),
    ("135M", "LoRA", 1e-3, {}, SFT + OTHER_STAGES),
    ("135M", "LoRA", 3e-3, {}, SFT),
    ("135M", "LoRA", 1e-3, {"num_train_epochs": 1}, SFT),
    ("135M", "LoRA", 1e-3, {"num_train_epochs": 5}, ("classes", "json")),
    ("135M", "LoRA", 1e-3, {"num_train_epochs": 1, "samples_per_step": 2}, SFT),
    ("135M", "LoRA", 3e-4, {"samples_per_step": 2}, OTHER_STAGES),
    ("135M", "LoRA", 1e-3, {"lora_rank": 8}, ("classes", "json")),
    ("135M", "LoRA", 1e-3, {"lr_scheduler_type": "constant", "warmup_ratio": 0}, SFT),
    ("135M", "Full", 1e-5, {}, ("dpo", "kto")),
    ("135M", "Full", 5e-5, {}, SFT + OTHER_STAGES),
    ("135M", "Full", 1e-4, {}, SFT),
    ("135M", "Full", 2e-4, {}, (*SFT, "pt")),
    ("360M", "LoRA", 6e-4, {}, SFT),
    ("360M", "LoRA", 2e-3, {}, SFT),
]


def task_rows(folder):
    """Task -> its training rows and its held-out rows."""

    def read(name):
        with (EXAMPLES / name).open(encoding="utf-8") as file:
            return list(csv.DictReader(file) if name.endswith("csv") else map(json.loads, file))

    def judged(pairs):
        return [
            {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
            for pair in pairs
            for side in ("chosen", "rejected")
        ]

    alpaca = [{"prompt": q, "completion": a} for q, a in instructions(folder, "en")]
    short = [row for row in alpaca if len(row["completion"]) > 60 and len(str(row)) < 330]
    documents = [
        {"text": row["completion"]} for row in alpaca if 250 < len(row["completion"]) < 500
    ]
    intents = [
        [{"prompt": row["text"], "completion": row["label"]} for row in read(f"intents-{part}.csv")]
        for part in ("train", "eval")
    ]
    pairs = read("replies-dpo.jsonl")
    return {
        "classes": intents,
        "json": (read("tickets-train.jsonl")[:64], read("tickets-eval.jsonl")),
        "text": (short[:64], short[64:128]),
        "dpo": (pairs[:24], pairs[-16:]),
        "kto": (judged(pairs[:12]), judged(pairs[-8:])),
        "pt": (documents[:32], documents[32:64]),
    }


def result_of(folder, size, task, settings):
    """The held-out figures after training with these settings, or with none before training."""
    name = "-".join([size, task, *(f"{key}={value}" for key, value in settings.items())])
    if not (file := folder / f"{name}.json").exists():
        given = {
            "model_name_or_path": MODEL.format(size),
            "train_dataset_path": folder / f"{task}-train.jsonl",
            "eval_dataset_path": folder / f"{task}-eval.jsonl",
            "eval_metrics": "none",
            **RECIPE,
            **TASKS[task].settings,
            **settings,
        }
        words = [f"{key}={value}" for key, value in given.items()]
        with tempfile.TemporaryDirectory() as out:
            words += [f"output_dir={out}", "device=cpu", "save_strategy=no", "report_to=none"]
            if settings:
                measure(*ERNIEKIT, "train", *words, "do_eval=false")
            file.write_text(json.dumps(measure(*ERNIEKIT, "eval", *words, "--json").reply))
    return json.loads(file.read_text())


def table(lines, results, tasks):
    titles = [f"{task}: {', '.join(TASKS[task].shown)}" for task in tasks]
    rows = [["Model", "Tuning", "Rate", "Other change", *titles], ["---"] * (4 + len(tasks))]
    for number, (size, tuning, rate, changes, _) in enumerate(lines):
        cells = [
            ", ".join(f"{result[f'eval_{name}']:.3f}" for name in TASKS[task].shown)
            if (result := results.get((number, task)))
            else ""
            for task in tasks
        ]
        if any(cells):
            changed = " ".join(f"`{key}={value}`" for key, value in changes.items())
            rows.append([size, tuning or "untuned", f"{rate:.0e}" if rate else "", changed, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="of the workloads")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, each on one thread")
    options = parser.parse_args()
    (folder := options.folder / "defaults").mkdir(parents=True, exist_ok=True)
    for task, parts in task_rows(options.folder).items():
        for part, rows in zip(("train", "eval"), parts):
            text = "".join(json.dumps(row) + "\n" for row in rows)
            (folder / f"{task}-{part}.jsonl").write_text(text, encoding="utf-8")
    os.environ["OMP_NUM_THREADS"] = "1"
    untuned = [("135M", None, None, {}, SFT + OTHER_STAGES), ("360M", None, None, {}, SFT)]
    lines = sorted([*untuned, *SWEEP], key=lambda line: line[0])
    runs = {}
    with ThreadPoolExecutor(options.jobs) as threads:
        for number, (size, tuning, rate, changes, tasks) in enumerate(lines):
            settings = {"fine_tuning": tuning, "learning_rate": rate, **changes} if tuning else {}
            for task in tasks:
                runs[number, task] = threads.submit(result_of, folder, size, task, settings)
    results = {key: run.result() for key, run in runs.items()}
    print(table(lines, results, SFT), table(lines, results, OTHER_STAGES), sep="\n\n")


if __name__ == "__main__":
    main()
