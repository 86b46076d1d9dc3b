"""Baidu's VisualDL."""

from collections.abc import Mapping
from pathlib import Path

from visualdl import LogWriter

from erniekit.trackers.tracker import Tracked, Tracker


class VisualDL(Tracker):
    def __init__(self, folder: Path, run: Tracked) -> None:
        self._writer = LogWriter(str(folder))

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name.replace("%", "_"), value, step)  # It refuses that sign.

    def close(self) -> None:
        self._writer.close()
