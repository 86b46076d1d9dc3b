"""The arguments that `chat`, `predict` and `serve` share."""

import argparse
import sys
from typing import Any

from erniekit import distributed
from erniekit.checkpoint.resolve import ResolvedModel
from erniekit.cli import options as shared
from erniekit.config.loader import overridden_keys
from erniekit.config.validators import WrongSettings
from erniekit.distributed import ParallelDims
from erniekit.errors import ConfigError
from erniekit.inference.engine import BATCH_SIZE, Responder
from erniekit.inference.request import SamplingParams
from erniekit.utils.text import printable

_FLAGS = ("max_new_tokens", "temperature", "top_p", "top_k", "seed", "stop")


def add_sampling(parser: argparse.ArgumentParser, longest: str = "512") -> None:
    parser.add_argument("--system", help="for prompts that have none; default: the run's")
    parser.add_argument("--max-new-tokens", type=shared.count, help=f"default: {longest}")
    parser.add_argument("--temperature", type=float, help="default: 0, which is greedy")
    parser.add_argument(
        "--top-p", type=float, help="draw from the likeliest tokens with this share"
    )
    parser.add_argument("--top-k", type=int, help="draw from this many likeliest tokens")
    parser.add_argument("--seed", type=int, help="repeats the draws; the same as seed=N")
    parser.add_argument("--stop", action="append", help="end before this text; may be repeated")


def add_batch_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch-size",
        type=shared.count,
        default=BATCH_SIZE,
        help=f"rows that are answered at once; default: {BATCH_SIZE}",
    )


def sampling_of(
    options: argparse.Namespace, target: ResolvedModel, **defaults: Any
) -> SamplingParams:
    _, _, overrides = shared.sorted_words(options)
    if shared.is_given(options, "seed"):
        defaults["seed"] = target.config.finetuning.seed
    if "max_new_tokens" in overridden_keys(overrides):
        defaults["max_new_tokens"] = target.config.finetuning.max_new_tokens
    given = {name: getattr(options, name) for name in _FLAGS if getattr(options, name) is not None}
    try:
        return SamplingParams(**{k: v for k, v in (defaults | given).items() if v is not None})
    except WrongSettings as error:
        name, problem = error.faults[0]
        raise ConfigError(f"--{name.replace('_', '-')}: {problem}") from None


def responder_of(options: argparse.Namespace, target: ResolvedModel, **how: bool) -> Responder:
    responder = Responder(target, options.system and as_text(options.system), **how)
    for note in responder.notes:
        say(note)
    return responder


def check_one_process(verb: str, options: argparse.Namespace, target: ResolvedModel) -> None:
    """A config's ranks are for training. Only those that this command asks for are refused."""
    run, (_, _, overrides) = target.config.finetuning, shared.sorted_words(options)
    asks = overridden_keys(overrides) & {"nproc_per_node", "nnodes"}
    is_a_rank = distributed.under_launcher() and ParallelDims.from_env().world_size > 1
    if is_a_rank or (asks and (run.nproc_per_node, run.nnodes) != (1, 1)):
        raise ConfigError(
            f"{verb} runs in one process, so nproc_per_node and a launcher do not apply. Start one "
            "for each card, with --device gpu:0, gpu:1 and so on."
        )


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def as_text(typed: str) -> str:
    """Bytes that are not of the terminal's encoding become question marks."""
    return typed.encode(errors="replace").decode()
