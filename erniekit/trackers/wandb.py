"""Weights & Biases. Its own variables say where and as whom."""

import os
from collections.abc import Mapping
from pathlib import Path

import wandb

from erniekit.trackers.tracker import Tracked, Tracker


class WandB(Tracker):
    def __init__(self, folder: Path, run: Tracked) -> None:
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

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        self._run.log({"step": step, **figures})

    def close(self) -> None:
        self._run.finish()
