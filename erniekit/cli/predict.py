"""`erniekit predict`: answer each row of a file."""

import argparse
import json
import signal
from pathlib import Path

from erniekit.cli import generating
from erniekit.cli import options as shared
from erniekit.commands.predict_file import predict
from erniekit.errors import ConfigError, Interrupted
from erniekit.evaluation.verdict import format_table, get_metrics, metric_tables
from erniekit.utils.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser, "TARGET FILE")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="a .jsonl, .csv or .xlsx file, for each row with its prediction",
    )
    shared.add_overwrite(parser, "--output")
    generating.add_sampling(parser, "the setting max_new_tokens, or 512")
    generating.add_batch_size(parser)
    shared.add_json(parser)


def run(options: argparse.Namespace) -> None:
    config, names, _ = shared.split_words(options)
    has_model_setting = names and shared.is_given(options, "model_name_or_path")
    if len(names) < (1 if config else 2) and not has_model_setting:
        raise ConfigError(
            "Name a target and a data file: erniekit predict RUN rows.csv --output FILE"
        )
    options.words.remove(names[-1])
    try:
        result = predict(
            generating.get_target(options),
            names[-1],
            options.output,
            batch_size=options.batch_size,
            overwrite=options.overwrite,
            on_note=generating.print_note,
            show_progress=True,
        )
    except KeyboardInterrupt:
        raise Interrupted(
            "\nInterrupted. Run the same command again to resume.", signal.SIGINT
        ) from None
    if result.answers_cut_off:
        generating.print_note(
            f"{result.answers_cut_off:,} of {counted(result.answers, 'answer')} reached the limit "
            f"of {result.max_new_tokens:,} tokens. --max-new-tokens raises it."
        )
    if options.json:
        counts = {"answers": result.answers, "answers_cut_off": result.answers_cut_off}
        print(
            json.dumps({"rows": result.rows, "seconds": result.seconds} | result.metrics | counts)
        )
        return
    rows = counted(result.rows, "row")
    print(printable(f"Wrote {rows} to {options.output} in {result.seconds:,.1f} s."))
    summary = [list(metric) for metric in get_metrics(result.metrics).items()]
    for table in (summary, *metric_tables(result.metrics)):
        if table:
            print(format_table(table))
