"""Arguments and output of `train`, and of `eval` and `export`, which take its result."""

import contextlib
import json
import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from erniekit import commands
from erniekit.cli import options as shared
from erniekit.commands.export_model import DTYPES
from erniekit.device import import_paddle
from erniekit.hub import METADATA_FILE
from erniekit.training.api import train
from erniekit.training.events import LOGGER, Event
from erniekit.utils.process import mute_logger

_BAR = "{percentage:3.0f}% {bar:16} step {n}/{total}{postfix}, {remaining} left"
#: Without a terminal, the bar is printed at each tenth of the run, and at least this often.
_MAX_SILENT_SECONDS = 120


def add_train_arguments(parser: ArgumentParser) -> None:
    shared.add_config(parser)


def run_train(options: Namespace) -> None:
    config = shared.get_config(options, uses_metrics=True)
    import_paddle()  # The process is ours, so Paddle may keep the handlers that explain a crash.
    printer = ProgressPrinter(has_bar=not config.finetuning.disable_tqdm)
    with contextlib.closing(printer), mute_logger(LOGGER):
        train(config, [printer])


class ProgressPrinter:
    """A callback that prints a run's events. Steps are a progress bar, or else a line each."""

    def __init__(self, *, has_bar: bool) -> None:
        self._has_bar = has_bar
        self._is_terminal = sys.stderr.isatty()
        self._bar: Any = None
        self._last_printed = time.monotonic()

    def __call__(self, event: Event) -> None:
        with contextlib.suppress(OSError):  # A closed terminal or pipe is no reason to stop a run.
            self._show(event)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self, event: Event) -> None:
        is_step_line = event.kind == "log" and not self._has_bar
        if is_step_line or event.kind in ("note", "warning", "evaluation"):
            tqdm.write(event.text)
            sys.stdout.flush()
        elif event.kind == "start" and self._has_bar and event.step < event.steps:
            # Without a terminal the bar only keeps time, and `_advance` prints it now and then.
            delay = 0 if self._is_terminal else float("inf")
            self._bar = tqdm(total=event.steps, initial=event.step, bar_format=_BAR, delay=delay)
        elif event.kind == "step" and self._has_bar:
            self._advance(event)

    def _advance(self, event: Event) -> None:
        self._bar.set_postfix_str(event.text, refresh=False)
        self._bar.total = event.steps  # A long run's length is an estimate at first.
        self._bar.update()
        is_new_tenth = event.step * 10 // event.steps > (event.step - 1) * 10 // event.steps
        is_overdue = time.monotonic() - self._last_printed > _MAX_SILENT_SECONDS
        if not self._is_terminal and (is_new_tenth or is_overdue):
            print(self._bar, file=sys.stderr, flush=True)
            self._last_printed = time.monotonic()
        if event.step == event.steps:
            self.close()


def add_eval_arguments(parser: ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_json(parser)


def run_eval(options: Namespace) -> None:
    def show(event: Event) -> None:
        if event.kind == "evaluation":
            print(json.dumps(event.metrics) if options.json else event.text)
        else:
            print(event.text, file=sys.stderr)

    target = shared.get_target(options, reads_its_data=True)
    import_paddle()  # As in `run_train`.
    commands.evaluate(target, callbacks=[show])


def add_export_arguments(parser: ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("-o", "--output", type=Path, help="default: export/ in the run's folder")
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        default="float32",
        help="default: float32, which rounds nothing of the adapter away",
    )
    parser.add_argument(
        "--include-prompts",
        action="store_true",
        help="keep the training rows' tools and classes, and quote the system prompt in the card",
    )


def run_export(options: Namespace) -> None:
    result = commands.export(
        shared.get_target(options),
        output=options.output,
        dtype=options.dtype,
        include_prompts=options.include_prompts,
    )
    print(f"Exported {result.model} to {result.folder}.")
    if result.has_system_prompt:
        print(
            f"Its {METADATA_FILE} has the system prompt, which erniekit gives it by default. "
            "To leave that out, add system=null."
        )
    if result.omits_tools:
        print("It leaves out the training rows' tools. --include-prompts keeps them.")
    if result.omits_classes:
        print("It leaves out the list of classes for --choices auto. --include-prompts keeps it.")
    if result.rounds_adapter:
        print(
            f"Warning: {options.dtype} rounds small updates away, so this may be nearer to the "
            "base than the model that was trained. Compare the two with `erniekit eval`."
        )
