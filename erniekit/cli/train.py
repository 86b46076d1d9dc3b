"""`erniekit train`: fine-tune, or resume."""

import argparse

from erniekit.cli import eval as evaluation
from erniekit.cli import options as shared
from erniekit.training import launch, startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser)
    parser.set_defaults(json=False)


def run(options: argparse.Namespace) -> int:
    config = shared.config_of(options)
    if not config.finetuning.do_train:
        return evaluation.run(options)
    if (ranks := launch.ranks_to_start(config.finetuning)) is not None:
        return launch.run_ranks(config.finetuning, ranks, options.command)
    startup.train(config)
    return 0
