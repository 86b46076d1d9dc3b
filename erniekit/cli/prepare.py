"""`erniekit prepare`: build the indices and print the plan."""

import argparse
import json
from typing import Any

from erniekit.checkpoint.run_dir import RunDir
from erniekit.cli import options as shared
from erniekit.cli.plans import open_datasets, planned_run, source_lines
from erniekit.data.batching.plan import Plan
from erniekit.data.batching.step_counter import StepCounter
from erniekit.data.index.cache import cache_list
from erniekit.data.index.dataset import data_warnings
from erniekit.data.inspection import summarise
from erniekit.training import defaults
from erniekit.training.run_dir_writer import list_before_a_run, skipped_rows
from erniekit.utils.files import cache_folder
from erniekit.utils.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_data(parser)
    shared.add_json(parser)


def run(options: argparse.Namespace) -> None:
    config = shared.data_config_of(options)
    datasets = open_datasets(config)
    for dataset in datasets.values():
        dataset.enforce_policies()
    resolved = planned_run(config, datasets["train"])
    run, stream = resolved.config.finetuning, resolved.stream
    summary = summarise(stream.plan)  # It packs the first epoch, so counting that is free.
    length = StepCounter.of(stream, run)
    is_one_epoch = run.max_steps < 0 and run.num_train_epochs == 1
    steps = stream.step_count(0) if is_one_epoch else length.total
    samples = stream.plan.samples_per_step
    plan: dict[str, Any] = summary | {
        "ranks": stream.batch_layout.world_size,
        "samples_per_step": samples,
        "packs_per_step": None if samples else stream.batch_layout.packs_per_step,
        "steps": steps,
        "steps_are_estimated": not (is_one_epoch or length.is_exact),
        "chosen": resolved.chosen,
        "notes": [*data_warnings(datasets.values()), *defaults.size_warnings(resolved, steps)],
    }
    if "eval" in datasets:
        plan["evaluation"] = summarise(Plan(datasets["eval"], seed=0, split="eval"))
    if any(dataset.count("faulty") for dataset in datasets.values()):
        folder, skipped = RunDir(config.finetuning.output_dir), skipped_rows(datasets.values())
        is_there = list_before_a_run(folder, skipped)
        path = (
            folder.skipped_file
            if is_there
            else cache_list(cache_folder(config.data.cache_dir), skipped)
        )
        plan["skipped_rows_file"] = str(path)
    if options.json:
        print(json.dumps(plan))
        return

    lines = ["Training data", *(line for s in plan["sources"] for line in source_lines(s))]
    if "evaluation" in plan:
        lines.append("Evaluation data")
        lines += (line for s in plan["evaluation"]["sources"] for line in source_lines(s))
    packs = f"{config.data.max_seq_len:,} tokens in the first epoch, {plan['pack_fill']:.1%} full"
    if rows := config.data.packing_size:
        packs = f"{counted(rows, 'row')} in the first epoch"
    lines += [
        *plan["notes"],
        f"Packs: {plan['packs']:,} of {packs}",
        f"Prefix sharing: {plan['input_tokens']:,} tokens are computed as "
        f"{plan['computed_tokens']:,} ({plan['sharing_saving']:.2f}x)",
        f"Steps: {'about ' * plan['steps_are_estimated']}{plan['steps']:,}, of "
        f"{defaults.describe_step(stream)} each, on {counted(plan['ranks'], 'rank')}",
    ]
    if choices := defaults.describe_choices(resolved):
        lines.append(f"Chosen by default: {choices}")
    if run.nproc_per_node == "auto" and not samples:
        lines.append(
            "  This counts one rank a node. Add nproc_per_node=N for your machine's steps."
        )
    if "skipped_rows_file" in plan:
        lines.append(f"The skipped rows are listed in {plan['skipped_rows_file']}.")
    print(printable("\n".join(lines)))
