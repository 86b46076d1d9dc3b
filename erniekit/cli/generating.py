"""The arguments that `chat`, `predict` and `serve` share."""

import argparse
import sys

from erniekit.cli import options as shared
from erniekit.config.validators import InvalidSettings
from erniekit.errors import ConfigError
from erniekit.inference.engine import BATCH_SIZE, SAMPLING_OPTIONS, Target
from erniekit.inference.request import SamplingParams
from erniekit.utils.text import printable


def add_sampling(parser: argparse.ArgumentParser, default_length: str = "512") -> None:
    parser.add_argument("--system", help="for prompts that have none; default: the run's")
    parser.add_argument("--max-new-tokens", type=shared.count, help=f"default: {default_length}")
    parser.add_argument("--temperature", type=float, help="default: 0, which is greedy")
    parser.add_argument(
        "--top-p", type=float, help="sample from the likeliest tokens with this share"
    )
    parser.add_argument("--top-k", type=int, help="sample from this many likeliest tokens")
    parser.add_argument("--seed", type=int, help="makes sampling repeatable; the same as seed=N")
    parser.add_argument("--stop", action="append", help="end before this text; may be repeated")


def add_batch_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch-size",
        type=shared.count,
        default=BATCH_SIZE,
        help=f"rows that are answered at once; default: {BATCH_SIZE}",
    )


def get_target(options: argparse.Namespace) -> Target:
    """Resolve the model on the command line, with its settings and the sampling flags."""
    resolved = shared.get_target(options)
    config_file, names, overrides = shared.split_words(options)
    flags = {k: v for k, v in vars(options).items() if k in SAMPLING_OPTIONS and v is not None}
    try:
        SamplingParams(**flags)
    except InvalidSettings as error:
        name, problem = error.errors[0]
        raise ConfigError(f"--{name.replace('_', '-')}: {problem}") from None
    system = options.system and valid_text(options.system)
    return Target(resolved, names[0] if names else None, config_file, overrides, system, flags)


def print_note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def valid_text(typed: str) -> str:
    """Replace bytes that are not of the terminal's encoding with question marks."""
    return typed.encode(errors="replace").decode()
