"""A run's figures: tallied, told to its listeners, and written to metrics.jsonl and trackers."""

from collections import Counter
from typing import Any

from erniekit.checkpoint.run_dir import MetricsFile
from erniekit.data.batching.step_counter import StepCounter
from erniekit.evaluation.evaluator import describe
from erniekit.training.events import EventEmitter
from erniekit.training.trackers import Trackers
from erniekit.utils.text import counted


class MetricsLogger:
    def __init__(
        self, voice: EventEmitter, length: StepCounter, epoch_rows: int, tallies: dict[str, Any]
    ) -> None:
        """`tallies` is what `state` returned at the checkpoint, or empty for a new run."""
        self._voice, self._length, self._epoch_rows = voice, length, epoch_rows
        #: Sums since the last logged step, and over the whole run.
        self._window: Any = Counter(tallies.get("window"))
        self._run: Any = Counter(tallies.get("run"))
        self._files: tuple[MetricsFile, Trackers] | None = None

    def write_to(self, metrics: MetricsFile, trackers: Trackers, step: int, evaluated: int) -> None:
        """On the rank that writes. Steps and evaluations after these are yet to come."""
        metrics.forget_after(step, evaluated)
        self._files = metrics, trackers

    def close(self) -> None:
        if self._files:
            self._files[1].close()

    def state(self) -> dict[str, Any]:
        return {"window": dict(self._window), "run": dict(self._run)}

    def tell(self, kind: str, step: int, text: str, metrics: dict[str, Any] | None = None) -> None:
        self._voice.tell(kind, text, step=step, steps=self._length.total, metrics=metrics or {})

    def add_step(
        self, step: int, metrics: dict[str, float], counts: Counter[str], seconds: float
    ) -> None:
        # A step of KTO has no mean reward for a kind of row that it lacks.
        known = self._means().keys()
        self._window.update(f"without {name}" for name in known - metrics.keys())
        self._window.update({f"without {n}": self._window["steps"] for n in metrics.keys() - known})
        for tally in (self._window, self._run):
            tally.update(counts, steps=1, seconds=seconds)
        self._window.update({f"mean {name}": value for name, value in metrics.items()})
        speed = self._run["positions"] / self._run["seconds"]
        self.tell("step", step, f"loss {metrics['loss']:.4f}, {speed:,.0f} tokens/s", metrics)

    def log_step(self, step: int, state: dict[str, Any]) -> None:
        """`state` has the figures that hold at this step, and are no mean since the last."""
        means, window, self._window = self._means(), self._window, Counter()
        entry = means | state | {"epochs_done": self._run["samples"] / self._epoch_rows}
        entry |= {name: window[name] for name in ("samples", "tokens", "seconds")}
        self._write(step, entry)
        figures = ", ".join(f"{name} {value:.4f}" for name, value in means.items())
        speed = window["positions"] / window["seconds"]
        self.tell(
            "log",
            step,
            f"Step {step}/{self._length.total}: {figures}, {speed:,.0f} tokens/s",
            entry,
        )

    def log_evaluation(self, step: int, moment: str, result: dict[str, Any]) -> None:
        self._write(step, result)
        if self._files and len(result["sources"]) > 1:
            sources = result["sources"].items()
            self._files[1].add(step, {f"eval_loss/{n}": own["eval_loss"] for n, own in sources})
        self.tell("evaluation", step, f"Evaluation loss {moment}: {describe(result)}", result)

    def log_best(self, step: int, best_step: int) -> None:
        self._write(step, {"best_step": best_step})

    def summary(self) -> str:
        tally = self._run
        return (
            f"Trained {counted(tally['samples'], 'row')} in {tally['seconds']:,.0f} s "
            f"({tally['samples'] / tally['seconds']:,.2f} rows/s). Sharing prefixes computed "
            f"{tally['input_tokens']:,} tokens as {tally['positions']:,} "
            f"({tally['input_tokens'] / tally['positions']:.2f}x)."
        )

    def _means(self) -> dict[str, float]:
        window = self._window
        names = [key.removeprefix("mean ") for key in window if key.startswith("mean ")]
        return {n: window[f"mean {n}"] / (window["steps"] - window[f"without {n}"]) for n in names}

    def _write(self, step: int, entry: dict[str, Any]) -> None:
        if self._files:
            metrics, trackers = self._files
            metrics.append({"step": step, **entry})
            if figures := {name: v for name, v in entry.items() if isinstance(v, float)}:
                trackers.add(step, figures)
