"""What a run reports as it goes: metrics.jsonl, VisualDL, and the progress bar."""

import json
import os
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from erniekit import distributed
from erniekit.config import Config
from erniekit.files import write_text
from erniekit.messages import printable
from erniekit.runs.folder import METRICS, output_folder

#: Set by our launcher when it relays a rank's output to a terminal.
TERMINAL_VARIABLE = "ERNIEKIT_TERMINAL"
_BAR = "{percentage:3.0f}% {bar:16} step {n}/{total}{postfix}, {remaining} left"
_QUIET_SECONDS = 120


def say(text: str) -> None:
    """Print once for each node."""
    if distributed.local_rank() == 0:
        tqdm.write(printable(text))
        sys.stdout.flush()


class Journal:
    def __init__(self, config: Config, step: int, total: int, tallies: dict[str, Any]) -> None:
        """`tallies` is what `state` returned at `step`, or empty for a new run."""
        self._as_lines = config.finetuning.disable_tqdm
        self._live = sys.stderr.isatty() or TERMINAL_VARIABLE in os.environ
        self._first_step, self._total = step, total
        self._bar: Any = None
        self._shown = time.monotonic()
        #: Sums since the last logged step, and over the whole run.
        self._window: Any = Counter(tallies.get("window"))
        self.run: Any = Counter(tallies.get("run"))
        self._metrics = output_folder(config) / METRICS
        self._charts = None
        if distributed.rank() == 0:
            from visualdl import LogWriter

            _forget_after(self._metrics, step, total)
            charts = config.finetuning.logging_dir or output_folder(config) / "visualdl"
            self._charts = LogWriter(os.path.expanduser(charts))

    def state(self) -> dict[str, Any]:
        return {"window": dict(self._window), "run": dict(self.run)}

    def add_step(
        self, step: int, metrics: dict[str, float], counts: Counter[str], seconds: float
    ) -> None:
        for tally in (self._window, self.run):
            tally.update(counts, steps=1, seconds=seconds)
        self._window.update({f"mean {name}": value for name, value in metrics.items()})
        if distributed.local_rank() == 0 and not self._as_lines:
            speed = self.run["positions"] / self.run["seconds"]
            self._show(step, f"loss {metrics['loss']:.4f}, {speed:,.0f} tokens/s")

    def log_step(self, step: int, epoch: int, learning_rate: float) -> None:
        window, self._window = self._window, Counter()
        means = {
            name.removeprefix("mean "): total / window["steps"]
            for name, total in window.items()
            if name.startswith("mean ")
        }
        self._write(
            step,
            means
            | {"learning_rate": learning_rate, "epoch": epoch}
            | {name: window[name] for name in ("samples", "tokens", "seconds")},
        )
        if self._as_lines:
            figures = ", ".join(f"{name} {value:.4f}" for name, value in means.items())
            speed = window["positions"] / window["seconds"]
            say(f"Step {step}/{self._total}: {figures}, {speed:,.0f} tokens/s")

    def log_evaluation(self, step: int, result: dict[str, Any]) -> None:
        self._write(step, result)
        if self._charts and len(result["sources"]) > 1:
            for name, own in result["sources"].items():
                self._charts.add_scalar(
                    f"eval_loss/{name}".replace("%", "_"), own["eval_loss"], step
                )

    def start_bar(self) -> None:
        if distributed.local_rank() == 0 and not self._as_lines:
            # Away from a terminal the bar only keeps time, and `_show` prints it now and then.
            delay = 0 if self._live else float("inf")
            self._bar = tqdm(
                total=self._total, initial=self._first_step, bar_format=_BAR, delay=delay
            )

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def close(self) -> None:
        self.close_bar()
        if self._charts:
            self._charts.close()

    def _show(self, step: int, figures: str) -> None:
        self._bar.set_postfix_str(figures, refresh=False)
        self._bar.update()
        new_tenth = step * 10 // self._total > (step - 1) * 10 // self._total
        if not self._live and (new_tenth or time.monotonic() - self._shown > _QUIET_SECONDS):
            print(self._bar, file=sys.stderr, flush=True)
            self._shown = time.monotonic()

    def _write(self, step: int, entry: dict[str, Any]) -> None:
        if self._charts:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, **entry}) + "\n")
            for name, value in entry.items():
                if isinstance(value, float):
                    self._charts.add_scalar(name, value, step)


def _forget_after(path: Path, step: int, total: int) -> None:
    """Drop the lines of steps that will be done again, and a line that a kill cut short."""
    lines = path.read_text(encoding="utf-8").splitlines(True) if path.exists() and step > 0 else []
    entries = {line: json.loads(line) for line in lines if line.endswith("\n")}
    # The last evaluation comes after the last step's checkpoint, and the others before theirs.
    last_evaluated = step - (step >= total)
    kept = [
        line
        for line, entry in entries.items()
        if entry["step"] <= (step if "loss" in entry else last_evaluated)
    ]
    write_text(path, "".join(kept))
