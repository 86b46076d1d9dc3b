"""Experiment trackers for `report_to`. One that fails warns, and does not stop training."""

import importlib.util
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from erniekit import registry
from erniekit.checkpoint.run_dir import RunDir
from erniekit.config import FinetuningArguments
from erniekit.errors import ConfigError
from erniekit.training.events import EventEmitter


class TrackedRun(NamedTuple):
    """What a tracker is told about the run."""

    name: str
    #: The same after a resume, so that a service continues the same curves.
    id: str
    #: Without the settings that hold a prompt or data.
    settings: Mapping[str, Any]


class Tracker:
    """A tracker's interface. Each is registered by its library's name, and imports it on use."""

    def __init__(self, folder: Path, run: TrackedRun) -> None:
        raise NotImplementedError

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record a step's metrics. After a resume, steps may come again."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


def check_installed(names: Iterable[str]) -> None:
    for name in names:
        if not importlib.util.find_spec(name):
            raise ConfigError(
                f"report_to: {name} is not installed. Install the extra erniekit-readers[{name}], "
                f"or run `pip install {name}`."
            )


class Trackers:
    """A run's trackers together. One that fails is dropped, with a warning."""

    def __init__(self, emitter: EventEmitter) -> None:
        self._emitter = emitter
        self._trackers: dict[str, Tracker] = {}

    def open(self, args: FinetuningArguments, run_dir: RunDir, run: TrackedRun) -> None:
        """Open the trackers of `report_to`. Until then, `add` does nothing."""
        for name in dict.fromkeys(args.report_to):
            folder = Path(args.logging_dir or run_dir.tracker_dirs[name]).expanduser()
            with self._dropping_on_error(name):
                folder.mkdir(parents=True, exist_ok=True)
                self._trackers[name] = registry.load(registry.TRACKERS[name])(folder, run)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_error(name):
                tracker.add(step, metrics)

    def close(self) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_error(name):
                tracker.close()

    @contextmanager
    def _dropping_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library has its own exceptions.
            self._trackers.pop(name, None)
            self._emitter.warn(
                f"Warning: {name} failed ({type(error).__name__}: {str(error)[:300]}), so training "
                "continues without it. metrics.jsonl has every metric.",
                code="tracker_failed",
            )


class VisualDL(Tracker):
    """Baidu's VisualDL."""

    def __init__(self, folder: Path, run: TrackedRun) -> None:
        from visualdl import LogWriter

        self._writer = LogWriter(str(folder))

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name.replace("%", "_"), value, step)  # "%" is not allowed.

    def close(self) -> None:
        self._writer.close()


class TensorBoard(Tracker):
    """TensorBoard, without TensorFlow."""

    def __init__(self, folder: Path, run: TrackedRun) -> None:
        from tensorboard.summary import Writer

        self._writer = Writer(str(folder))

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WandB(Tracker):
    """Weights & Biases. The `WANDB_*` variables choose the server, project and account."""

    def __init__(self, folder: Path, run: TrackedRun) -> None:
        import wandb

        self._run = wandb.init(
            dir=folder,
            project=os.getenv("WANDB_PROJECT", "erniekit"),
            name=os.getenv("WANDB_NAME", run.name),
            id=os.getenv("WANDB_RUN_ID", run.id),
            resume="allow",
            reinit="create_new",  # The caller's own run stays open.
            config=dict(run.settings),
            # The terminal shows rows of the data. The command line and the code may hold prompts.
            settings=wandb.Settings(
                console="off", x_disable_meta=True, disable_git=True, save_code=False
            ),
        )
        # Its own count of steps cannot go back to a checkpoint's.
        self._run.define_metric("*", step_metric="step")

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        self._run.finish()


class SwanLab(Tracker):
    """SwanLab. The `SWANLAB_*` variables choose the server, project and account."""

    def __init__(self, folder: Path, run: TrackedRun) -> None:
        import swanlab

        self._run = swanlab.init(
            log_dir=str(folder),
            project=os.getenv("SWANLAB_PROJ_NAME", "erniekit"),
            name=os.getenv("SWANLAB_EXP_NAME", run.name),
            id=os.getenv("SWANLAB_RUN_ID", run.id),
            resume="allow",
            config=dict(run.settings),
            # The terminal shows rows of the data, and the command line may hold a prompt.
            settings=swanlab.Settings(terminal={"proxy_type": "none"}, probe={"runtime": False}),
        )

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log(dict(metrics), step=step)

    def close(self) -> None:
        self._run.finish()
