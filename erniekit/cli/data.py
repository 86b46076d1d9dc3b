"""Arguments and output of the data commands: `init`, `check`, `preview`, `prepare` and `cache`."""

import json
import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from erniekit import commands
from erniekit.checkpoint.output_files import OutputFile
from erniekit.cli import options as shared
from erniekit.commands.data import CheckReport, PrepareReport
from erniekit.commands.init_project import TEXT_MODEL
from erniekit.config import Config, load_config
from erniekit.data.index.dataset import grouped
from erniekit.data.inspection import PlanSummary
from erniekit.errors import ConfigError, DataError
from erniekit.utils.text import counted, printable, some_of

_LISTED_MATCHES = 5
_DROP_REASONS = {
    "faulty": "faulty",
    "too_long": "too long",
    "untrained": "with nothing to train",
    "header": "a repeated header",
}


def add_init_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="where to write; made if missing")
    parser.add_argument(
        "settings", nargs="*", default=[], metavar="key=value", help="more for that config"
    )
    parser.add_argument("--data", metavar="FILE", help="write DIR/train.yaml for this file")
    parser.add_argument("--model", help=f"a hub name or a folder; default: {TEXT_MODEL}")


def run_init(options: Namespace) -> None:
    folder = options.folder.expanduser()
    result = commands.init(folder, *options.settings, data=options.data, model=options.model)
    if result.survey is None:
        print("\n".join(f"Wrote {file}" for file in result.files))
        print(f"Next: cd {shlex.quote(str(folder))} && erniekit train configs/sft.yaml")
        print("For a file of your own: erniekit init DIR --data FILE")
        return
    [file] = result.files
    lines = [f"Wrote {file}, for {counted(result.survey.rows, 'row')}:", ""]
    lines += [*(f"  {line}" for line in result.config_text.splitlines()), ""]
    if result.survey.columns:
        lines.append(
            f"The columns are a guess. If they are wrong, delete {file}, and run init again "
            "with columns=prompt:NAME,completion:NAME."
        )
    if result.survey.errors:
        lines.append(
            "Some rows cannot be read. Fix them before you train, or set on_error=skip. "
            f"`erniekit check` lists them all. The first is {result.survey.errors[0]}"
        )
    shared.print_lines([*lines, f"Next: erniekit train {shlex.quote(str(file))}"])


def add_check_arguments(parser: ArgumentParser) -> None:
    shared.add_data(parser)
    shared.add_json(parser)
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    shared.add_overwrite(parser, "--html")


def run_check(options: Namespace) -> int:
    config = shared.get_data_config(options)
    try:
        report = commands.check(config, html=_html_file(options, config))
    except DataError as error:
        if options.json:
            fault = {"file": None, "line": None, "reason": "unreadable", "message": str(error)}
            print(json.dumps({"ok": False, "faults": [fault]}))
        raise
    if options.json:
        lists = ("faults", "warnings", "duplicates", "overlap")
        rows = {key: [row._asdict() for row in getattr(report, key)] for key in lists}
        print(json.dumps({"ok": report.ok, "rows": report.rows, **rows, "notes": report.notes}))
    else:
        shared.print_lines(_check_lines(report))
        if options.html:
            print(f"Wrote {options.html}.")
    return 0 if report.ok else 1


def _html_file(options: Namespace, config: Config) -> OutputFile | None:
    """Check that `--html` may be written. Only here is the YAML file known, which is an input."""
    if not options.html:
        return None
    config_file, _, _ = shared.split_words(options)
    return OutputFile(
        "--html", options.html, config.data, [config_file], overwrite=options.overwrite
    )


def _check_lines(report: CheckReport) -> Iterator[str]:
    yield from grouped(report.faults).lines()
    if report.warnings:
        yield f"{counted(len(report.warnings), 'row')} dropped or trimmed:"
        yield from (f"  {line}" for line in grouped(report.warnings).lines())
    for matches, heading, relation in (
        (report.duplicates, "duplicated", "repeats"),
        (report.overlap, "in the overlap of evaluation and training data", "has the prompt of"),
    ):
        if matches:
            yield f"{counted(len(matches), 'row')} {heading}:"
        yield from (f"  {row} {relation} {other}" for row, other in matches[:_LISTED_MATCHES])
        if len(matches) > _LISTED_MATCHES:
            yield "  ... --json lists all."
    yield from report.notes
    if report.images:
        yield f"The usable rows have {counted(report.images, 'image')}."
    yield (
        f"Checked {counted(report.rows, 'row')}: {counted(len(report.faults), 'fault')}, "
        f"{counted(len(report.duplicates), 'duplicate')}."
    )


def add_preview_arguments(parser: ArgumentParser) -> None:
    shared.add_data(parser)
    parser.add_argument(
        "-n", "--samples", type=shared.count, help="how many: 3 of each source, or none of a step"
    )
    parser.add_argument("--step", type=shared.count, help="list the source lines of this step")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with images")
    shared.add_overwrite(parser, "--html")


def run_preview(options: Namespace) -> None:
    config = shared.get_data_config(options)
    page = _html_file(options, config)
    preview = commands.preview(config, samples=options.samples, step=options.step, html=page)
    if step := preview.step:
        steps = f"about {step.steps}" if step.steps_are_estimated else step.steps
        tokens = f"{step.trained_tokens:,} trained tokens"
        if not step.trained_tokens:
            tokens = counted(len(step.rows), "prompt")
        print(f"Step {step.number} of {steps}, epoch {step.epoch}: {tokens}")
        shared.print_lines(step.rows)
    if preview.samples:
        is_coloured = sys.stdout.isatty() and not os.getenv("NO_COLOR")
        mark = "\x1b[1;32m⟦{}⟧\x1b[0m" if is_coloured else "⟦{}⟧"
        print(f"Trained text stands {mark.format('in these brackets')}.")
        for title, runs in preview.samples:
            print(f"\n--- {printable(title)}")
            for text, is_trained, _ in runs:
                print(mark.format(printable(text)) if is_trained else printable(text), end="")
            print()
        for note in preview.notes:
            print(f"\n{printable(note)}")
    if faulty := preview.faulty_rows:
        print(f"\nNot shown: {counted(faulty, 'faulty row')}. `erniekit check` lists them.")
    if options.html:
        print(f"\nWrote {options.html}.")


def add_prepare_arguments(parser: ArgumentParser) -> None:
    shared.add_data(parser)
    shared.add_json(parser)


def run_prepare(options: Namespace) -> None:
    config = shared.get_data_config(options)
    report = commands.prepare(config)
    if not options.json:
        shared.print_lines(_prepare_lines(report, config))
        return
    keys = ["ranks", "samples_per_step", "packs_per_step", "steps", "steps_are_estimated"]
    plan = asdict(report.training) | {k: getattr(report, k) for k in [*keys, "chosen", "notes"]}
    if report.evaluation:
        plan["evaluation"] = asdict(report.evaluation)
    if report.skipped_rows_file:
        plan["skipped_rows_file"] = str(report.skipped_rows_file)
    print(json.dumps(plan))


def _prepare_lines(report: PrepareReport, config: Config) -> Iterator[str]:
    plan = report.training
    yield from _split_lines("Training data", plan)
    if report.evaluation:
        yield from _split_lines("Evaluation data", report.evaluation)
    yield from report.notes
    size = f"{config.data.max_seq_len:,} tokens in the first epoch, {plan.pack_fill:.1%} full"
    if config.data.packing_size:
        size = f"{counted(config.data.packing_size, 'row')} in the first epoch"
    yield f"Packs: {plan.packs:,} of {size}"
    yield (
        f"Prefix sharing: {plan.input_tokens:,} tokens are computed as "
        f"{plan.computed_tokens:,} ({plan.sharing_saving:.2f}x)"
    )
    steps = f"about {report.steps:,}" if report.steps_are_estimated else f"{report.steps:,}"
    yield f"Steps: {steps}, of {report.step_description} each, on {counted(report.ranks, 'rank')}"
    if report.chosen_description:
        yield f"Chosen by default: {report.chosen_description}"
    if config.finetuning.nproc_per_node == "auto" and not report.samples_per_step:
        yield "  This counts one rank a node. Add nproc_per_node=N for your machine's steps."
    if report.skipped_rows_file:
        yield f"The skipped rows are listed in {report.skipped_rows_file}."


def _split_lines(title: str, plan: PlanSummary) -> Iterator[str]:
    yield title
    for source in plan.sources:
        parts = [counted(source.rows, "row"), f"{source.kept:,} kept"]
        if source.trimmed:
            parts.append(f"{source.trimmed:,} of them trimmed")
        if source.in_other_split:
            parts.append(f"{source.in_other_split:,} in the other split")
        parts += [f"{n:,} dropped ({_DROP_REASONS[why]})" for why, n in source.dropped.items()]
        yield f"  {source.path}: {', '.join(parts)}"
        if source.kept and not plan.trained_tokens:
            yield f"    {counted(source.rows_per_epoch, 'prompt')} an epoch"
        elif source.kept:
            yield (
                f"    {counted(source.rows_per_epoch, 'row')} an epoch, with "
                f"{source.trained_tokens:,} trained tokens ({source.token_share:.1%} of all)"
            )
        else:
            yield "    It is empty, and left out."


def add_cache_arguments(parser: ArgumentParser) -> None:
    shared.add_config(parser, " that sets cache_dir")
    parser.add_argument(
        "--clear", action="store_true", help="delete them; they are rebuilt on need"
    )


def run_cache(options: Namespace) -> None:
    file, names, overrides = shared.split_words(options)
    if names:
        raise ConfigError(f"'{names[0]}' is not understood. Use --clear, or cache_dir=DIR.")
    config = load_config(file, [("model_name_or_path", "unused"), *overrides])
    report = commands.cache(config.data.cache_dir, clear=options.clear)
    shared.print_lines(
        f"{index.size_bytes / 1e6:9,.1f} MB  {some_of(index.files, 3)}: "
        f"{counted(index.samples, 'sample')} for {index.tokenizer}, max_seq_len {index.max_seq_len}"
        for index in report.indices
    )
    amount = "1 index" if report.index_count == 1 else f"{report.index_count} indices"
    if report.image_count:
        amount += f" and {counted(report.image_count, 'image')}"
    amount += f", {report.size_bytes / 1e6:,.1f} MB"
    folder = report.folder
    print(f"Removed {amount} from {folder}." if options.clear else f"{folder} holds {amount}.")
