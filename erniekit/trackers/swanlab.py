"""SwanLab. Its own variables say where and as whom."""

import os
from collections.abc import Mapping
from pathlib import Path

import swanlab

from erniekit.trackers.tracker import Tracked, Tracker


class SwanLab(Tracker):
    def __init__(self, folder: Path, run: Tracked) -> None:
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

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        self._run.log(dict(figures), step=step)

    def close(self) -> None:
        self._run.finish()
