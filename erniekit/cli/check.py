"""`erniekit check`: every fault in the data, and what else deserves a look."""

import argparse
import json
from pathlib import Path
from typing import Any

from erniekit.cli import options as shared
from erniekit.cli.page import write_check_page
from erniekit.cli.plans import open_datasets
from erniekit.data.index.dataset import Dataset, data_warnings, grouped
from erniekit.data.index.format import Reject
from erniekit.data.inspection import find_duplicates, find_overlap
from erniekit.errors import DataError
from erniekit.evaluation.examples import class_warnings
from erniekit.utils.text import counted, printable

_EXAMPLES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_data(parser)
    shared.add_json(parser)
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    shared.add_overwrite(parser, "--html")


def run(options: argparse.Namespace) -> int:
    config = shared.data_config_of(options)
    page = options.html and shared.destination_of(options, "--html", options.html, config.data)
    try:
        datasets = open_datasets(config)
    except DataError as error:
        if options.json:
            fault = {"file": None, "line": None, "reason": "unreadable", "message": str(error)}
            print(json.dumps({"ok": False, "faults": [fault]}))
        raise
    report = _report(datasets)
    if options.html:
        write_check_page(page, config, datasets, report)
    if options.json:
        print(json.dumps(report))
    else:
        print(printable("\n".join(_lines(report))))
        if options.html:
            print(f"Wrote {options.html}.")
    return 0 if report["ok"] else 1


def _report(datasets: dict[str, Dataset]) -> dict[str, Any]:
    training = datasets["train"]
    # With eval_split, both splits read the same files.
    sources = {source.name: source for dataset in datasets.values() for source in dataset.sources}
    rejects = [reject for source in sources.values() for reject in source.index.rejects()]
    fatal = {"faulty", *training.stopping_reasons}
    faults = [reject._asdict() for reject in rejects if reject.reason in fatal]
    empty = [
        dataset.why_empty() for dataset in datasets.values() if not any(map(len, dataset.sources))
    ]
    overlap = find_overlap(training, datasets["eval"]) if "eval" in datasets else ()
    return {
        "ok": not faults and not empty,
        "rows": sum(source.index.manifest["records"] for source in sources.values()),
        "faults": faults,
        "warnings": [reject._asdict() for reject in rejects if reject.reason not in fatal],
        "duplicates": [
            {"row": row, "same_as": first}
            for dataset in datasets.values()
            for row, first in find_duplicates(dataset)
        ],
        "overlap": [{"row": row, "same_as": trained} for row, trained in overlap],
        "notes": [
            *(empty if not faults else ()),
            *(
                f"{name} adds no rows."
                for name, s in sources.items()
                if not s.index.manifest["records"]
            ),
            *data_warnings(datasets.values()),
            *class_warnings(training, datasets.get("eval")),
        ],
    }


def _lines(report: dict[str, Any]) -> list[str]:
    def located(rejects: list[dict[str, Any]]) -> list[str]:
        return grouped(Reject(**reject) for reject in rejects).lines()

    lines = located(report["faults"])
    if warnings := report["warnings"]:
        lines.append(f"{counted(len(warnings), 'row')} dropped or trimmed:")
        lines += [f"  {line}" for line in located(warnings)]
    findings = {
        "duplicated": ["{row} repeats {same_as}".format(**d) for d in report["duplicates"]],
        "in the overlap of evaluation and training data": [
            "{row} has the prompt of {same_as}".format(**row) for row in report["overlap"]
        ],
    }
    for finding, rows in findings.items():
        if rows:
            lines.append(f"{counted(len(rows), 'row')} {finding}:")
            lines += [f"  {row}" for row in rows[:_EXAMPLES]]
            lines += ["  ... --json lists all."] * (len(rows) > _EXAMPLES)
    return [
        *lines,
        *report["notes"],
        f"Checked {counted(report['rows'], 'row')}: {counted(len(report['faults']), 'fault')}, "
        f"{counted(len(report['duplicates']), 'duplicate')}.",
    ]
