"""`erniekit predict`: answer each row of a file."""

import argparse
import json
import signal
from pathlib import Path

from erniekit.cli import generating
from erniekit.cli import options as shared
from erniekit.commands.predict import Prediction
from erniekit.errors import ConfigError, Interrupted
from erniekit.evaluation.verdict import aligned, figures_in, tables_in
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
    config, names, _ = shared.sorted_words(options)
    if len(names) + bool(config) < 2 and not (
        names and shared.is_given(options, "model_name_or_path")
    ):
        raise ConfigError(
            "Name a target and a data file: erniekit predict RUN rows.csv --output FILE"
        )
    options.words.remove(names[-1])
    target = shared.target_of(options)
    generating.check_one_process("predict", options, target)
    target.stored_code.check_not_needed("reader")
    settings = target.config.finetuning
    sampling = generating.sampling_of(
        options, target, max_new_tokens=settings.max_new_tokens, seed=settings.seed
    )
    output = shared.destination_of(
        options, "--output", options.output, target.config.data, names[-1]
    )
    prediction = Prediction(
        responder=generating.responder_of(options, target, reads_files=True),
        file=names[-1],
        output=output,
        sampling=sampling,
        batch_size=options.batch_size,
        settings=settings,
        stored_code=target.stored_code,
        say=generating.say,
    )
    try:
        result = prediction.run()
    except KeyboardInterrupt:
        raise Interrupted(
            "\nInterrupted. Run the same command again to go on.", signal.SIGINT
        ) from None
    if cut := result["answers_cut_off"]:
        generating.say(
            f"{cut:,} of {counted(result['answers'], 'answer')} reached the limit of "
            f"{sampling.max_new_tokens:,} tokens. --max-new-tokens raises it."
        )
    if options.json:
        print(json.dumps(result))
        return
    rows, seconds = counted(result["rows"], "row"), result["seconds"]
    print(printable(f"Wrote {rows} to {options.output} in {seconds:,.1f} s."))
    for table in ([[*figure] for figure in figures_in(result).items()], *tables_in(result)):
        if table:
            print(aligned(table))
