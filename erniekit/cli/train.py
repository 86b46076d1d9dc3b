"""`erniekit train`: fine-tune, or resume."""

import argparse
import contextlib

from erniekit.cli import options as shared
from erniekit.cli.console import Console
from erniekit.device import import_paddle
from erniekit.training.api import train
from erniekit.training.events import LOGGER
from erniekit.utils.process import unlogged


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser)


def run(options: argparse.Namespace) -> None:
    config = shared.config_of(options, scores=True)
    import_paddle()  # The process is ours, so Paddle may keep the handlers that explain a crash.
    with (
        contextlib.closing(Console(as_lines=config.finetuning.disable_tqdm)) as console,
        unlogged(LOGGER),
    ):
        train(config, [console])
