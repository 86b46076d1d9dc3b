"""What a tracker is, and a run's trackers together. None of them is worth a run."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from erniekit import registry
from erniekit.errors import ConfigError


class Tracked(NamedTuple):
    name: str
    #: The same after a resume, so that a service goes on with the same curves.
    id: str
    settings: Mapping[str, Any]


class Tracker:
    """Its line in the registry has the name of its library, which only its own file imports."""

    def __init__(self, folder: Path, run: Tracked) -> None:
        raise NotImplementedError

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        """After a resume, steps may come again."""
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
    def __init__(
        self, folders: Mapping[str, Path], run: Tracked, warn: Callable[[str], None]
    ) -> None:
        """`folders` are by the trackers' names."""
        self._warn = warn
        self._open: dict[str, Tracker] = {}
        for name, folder in folders.items():
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self._open[name] = registry.load(registry.TRACKERS[name])(folder, run)
            except Exception as error:  # Each library has its own.
                self._give_up(name, error)

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        self._each(lambda tracker: tracker.add(step, figures))

    def close(self) -> None:
        self._each(lambda tracker: tracker.close())

    def _each(self, call: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                call(tracker)
            except Exception as error:
                del self._open[name]
                self._give_up(name, error)

    def _give_up(self, name: str, error: Exception) -> None:
        self._warn(
            f"Warning: {name} failed ({type(error).__name__}: {str(error)[:300]}), so the run goes "
            "on without it. metrics.jsonl has every figure."
        )
