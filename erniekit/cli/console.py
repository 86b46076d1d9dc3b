"""A run's events on the terminal: lines, and a progress bar."""

import contextlib
import sys
import time
from typing import Any

from tqdm import tqdm

from erniekit.training.events import Event

_BAR = "{percentage:3.0f}% {bar:16} step {n}/{total}{postfix}, {remaining} left"
_QUIET_SECONDS = 120


class Console:
    def __init__(self, *, as_lines: bool) -> None:
        """With `as_lines`, each logged step is a line, and there is no bar."""
        self._printed = {"note", "warning", "evaluation", *["log"] * as_lines}
        self._has_bar, self._is_live = not as_lines, sys.stderr.isatty()
        self._bar: Any = None
        self._shown = time.monotonic()

    def __call__(self, event: Event) -> None:
        with contextlib.suppress(OSError):  # A closed terminal or pipe is no reason to stop a run.
            self._show(event)

    def _show(self, event: Event) -> None:
        if event.kind in self._printed:
            tqdm.write(event.text)
            sys.stdout.flush()
        elif event.kind == "start" and self._has_bar and event.step < event.steps:
            # Away from a terminal the bar only keeps time, and `_advance` prints it now and then.
            delay = 0 if self._is_live else float("inf")
            self._bar = tqdm(total=event.steps, initial=event.step, bar_format=_BAR, delay=delay)
        elif event.kind == "step" and self._has_bar:
            self._advance(event)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _advance(self, event: Event) -> None:
        self._bar.set_postfix_str(event.text, refresh=False)
        self._bar.total = event.steps  # A long run's is an estimate at first.
        self._bar.update()
        new_tenth = event.step * 10 // event.steps > (event.step - 1) * 10 // event.steps
        if not self._is_live and (new_tenth or time.monotonic() - self._shown > _QUIET_SECONDS):
            print(self._bar, file=sys.stderr, flush=True)
            self._shown = time.monotonic()
        if event.step == event.steps:
            self.close()
