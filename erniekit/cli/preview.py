"""`erniekit preview`: samples as the model will see them, or the rows of one step."""

import argparse
import itertools
import os
import sys
from pathlib import Path

from erniekit.cli import options as shared
from erniekit.cli.page import write_page
from erniekit.cli.plans import open_datasets, planned_run
from erniekit.data.batching.loader import BatchLoader
from erniekit.data.batching.step_counter import StepCounter
from erniekit.data.index.dataset import data_warnings
from erniekit.data.inspection import shown_branches
from erniekit.errors import ConfigError, DataError
from erniekit.utils.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_data(parser)
    parser.add_argument(
        "-n", "--samples", type=shared.count, help="how many: 3 of each source, or none of a step"
    )
    parser.add_argument("--step", type=shared.count, help="list the source lines of this step")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with images")
    shared.add_overwrite(parser, "--html")


def run(options: argparse.Namespace) -> None:
    config = shared.data_config_of(options)
    page = options.html and shared.destination_of(options, "--html", options.html, config.data)
    dataset = open_datasets(config)["train"]
    if not any(map(len, dataset.sources)):
        raise DataError(dataset.why_empty())
    if options.step:
        config, stream, _ = planned_run(config, dataset)
        length = StepCounter.of(stream, config.finetuning)
        sample_ids = _list_step(stream, length, options.step)
        del sample_ids[options.samples or (3 if options.html else 0) :]
    else:
        sample_ids = [n for ids in dataset.members() for n in ids[: options.samples or 3]]
    coloured = sys.stdout.isatty() and not os.getenv("NO_COLOR")
    opening, closing = ("\x1b[1;32m⟦", "⟧\x1b[0m") if coloured else ("⟦", "⟧")
    if sample_ids:
        print(f"Trained text stands {opening}in these brackets{closing}.")
    samples = [shown for sample_id in sample_ids for shown in shown_branches(dataset, sample_id)]
    for title, runs in samples:
        print(f"\n--- {printable(title)}")
        print(
            "".join(opening + printable(t) + closing if on else printable(t) for t, on, _ in runs)
        )
    if sample_ids:
        notes = [note for _, note in dataset.notes() if "faulty" not in note]
        for line in [*notes, *data_warnings([dataset])]:
            print(f"\n{printable(line)}")
    if faults := dataset.count("faulty"):
        print(f"\nNot shown: {counted(faults, 'faulty row')}. `erniekit check` lists them.")
    if options.html:
        write_page(page, "preview", samples=samples)
        print(f"\nWrote {options.html}.")


def _list_step(stream: BatchLoader, length: StepCounter, number: int) -> list[int]:
    if number > length.total:
        raise ConfigError(f"--step {number}: this run has {length}.")
    total = "about " * (not length.is_exact) + str(length.total)
    steps = itertools.chain.from_iterable(map(stream.steps, itertools.count()))
    step = next(itertools.islice(steps, number - 1, None))
    print(f"Step {number} of {total}, epoch {step.epoch}: {step.counts['tokens']:,} trained tokens")
    print(printable("\n".join(stream.places(step))))
    return sorted(set(step.entries["sample"].tolist()))
