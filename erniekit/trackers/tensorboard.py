"""TensorBoard, without TensorFlow."""

from collections.abc import Mapping
from pathlib import Path

from tensorboard.summary import Writer

from erniekit.trackers.tracker import Tracked, Tracker


class TensorBoard(Tracker):
    def __init__(self, folder: Path, run: Tracked) -> None:
        self._writer = Writer(str(folder))

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
