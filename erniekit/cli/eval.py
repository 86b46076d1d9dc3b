"""`erniekit eval`: score a model on the evaluation data."""

import argparse
import json
import sys

from erniekit.cli import options as shared
from erniekit.device import import_paddle
from erniekit.distributed import ParallelDims
from erniekit.training.events import Event, EventEmitter
from erniekit.training.parallel.launcher import inherited_job_hidden


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_json(parser)


def run(options: argparse.Namespace) -> None:
    target = shared.target_of(options, reads_its_data=True)
    target.stored_code.check_not_needed()
    import_paddle()

    from erniekit.training.evaluate_only import evaluate_only

    def show(event: Event) -> None:
        if event.kind == "evaluation":
            print(json.dumps(event.metrics) if options.json else event.text)
        else:
            print(event.text, file=sys.stderr)

    with inherited_job_hidden(target.config.finetuning):
        evaluate_only(
            target, EventEmitter(show if ParallelDims.from_env().rank == 0 else lambda _: None)
        )
