"""Arguments and output of `compare`."""

import dataclasses
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from erniekit.cli import options as shared
from erniekit.commands.compare_runs import Comparison, compare_named
from erniekit.evaluation.comparison import ChangedRows
from erniekit.evaluation.verdict import format_table
from erniekit.utils.text import counted, excerpt, printable

_SHOWN_ROWS = 3
#: The terminal has each curve at this many steps.
_CURVE_POINTS = 6


def add_compare_arguments(parser: ArgumentParser) -> None:
    shared.add_model(parser, "RUN RUN...")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with curves")
    shared.add_overwrite(parser, "--html")
    shared.add_json(parser)


def run_compare(options: Namespace) -> None:
    config, others, overrides = shared.split_words(options)
    # A YAML file is a target like any other here, and keeps its place among them.
    names = [word for word in options.words if word == config or word in others]
    comparison = compare_named(
        [options.config, *names] if options.config else names,
        overrides,
        options.html,
        options.overwrite,
        options.allow_code,
        lambda note: print(printable(note), file=sys.stderr, flush=True),
    )
    if options.json:
        print(json.dumps(dataclasses.asdict(comparison)))
        return
    shared.print_lines(_lines(comparison))
    if options.html:
        shared.print_lines([f"\nWrote {options.html}."])


def _lines(comparison: Comparison) -> Iterator[str]:
    if comparison.settings:
        yield f"Settings that differ:\n{format_table(comparison.settings_table())}\n"
    if comparison.curves:
        yield f"Curves, as each run logged them:\n{format_table(_curves_table(comparison))}\n"
    answers = (
        f", with {counted(comparison.answers, 'answer')} from each model"
        if comparison.answers
        else ""
    )
    yield f"On {counted(comparison.rows, 'held-out row')}{answers}:"
    yield format_table(comparison.metrics_table())
    first, *others = comparison.models
    for number, model in enumerate(others, 1):
        yield f"\n{model} against {first}:"
        yield format_table(comparison.differences_table(number))
        yield from _changed_lines(comparison.changed_rows[model])


def _curves_table(comparison: Comparison) -> list[list[Any]]:
    """Give each loss at common steps, as its last logged value up to that step."""
    losses = {
        name: runs for name, runs in comparison.curves.items() if name in ("loss", "eval_loss")
    }
    last = max((points[-1][0] for runs in losses.values() for points in runs if points), default=0)
    steps = np.unique(np.linspace(0, last, _CURVE_POINTS).round().astype(int)).tolist()
    rows: list[list[Any]] = [["up to step", *steps]]
    for name, runs in losses.items():
        for model, points in zip(comparison.models, runs):
            stretches = zip([-1, *steps], steps)
            logged = [[v for step, v in points if start < step <= end] for start, end in stretches]
            if points:
                rows.append([f"{name} of {model}", *(own[-1] if own else None for own in logged)])
    return rows


def _changed_lines(changed: ChangedRows) -> Iterator[str]:
    better = counted(len(changed.better), "row")
    yield f"By {changed.metric}, {better} got better and {len(changed.worse):,} worse."
    for title, rows in (("Worse", changed.worse), ("Better", changed.better)):
        for row in rows[:_SHOWN_ROWS]:
            old, new = (
                map(excerpt, row.predictions)
                if row.predictions
                else map("{:.3f}".format, row.scores)
            )
            yield f"  {title}: {row.row} {excerpt(row.question)}"
            yield f"    expected {excerpt(row.reference)}, from {old} to {new}"
