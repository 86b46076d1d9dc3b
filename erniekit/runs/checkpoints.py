"""Checkpoint folders: committing, finding and rotating them. Imports no Paddle.

checkpoint-N/
  state.json             format version, step, reader state, settings, model, and each file's digest
  weights.safetensors    the trained parameters by layer path: with LoRA, only the adapter
  moment1.safetensors    and so on, one file for each kind of optimizer state
  reference.safetensors  DPO and KTO: the reference log-probabilities
  tokenizer.json         and so on, where the base's tokenizer would not do

The end of a run gets one beyond `save_total_limit`. Once the result is there, that is renamed to
last-step/, where only a longer run or a damaged result looks for it.
"""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from erniekit.errors import ConfigError
from erniekit.files import atomic_folder, file_digest, read_json, remove_folder, write_json
from erniekit.hub import CHECKPOINT_STATE
from erniekit.models.store.side_files import foreign_files

CHECKPOINT_VERSION = 1


class Checkpoints:
    def __init__(self, output: Path) -> None:
        self._output, self.last_step = output, output / "last-step"

    def folder(self, step: int) -> Path:
        return self._output / f"checkpoint-{step}"

    def newest(self, *, or_last_step: bool = False) -> tuple[dict[str, Any] | None, list[Path]]:
        """The state of the newest checkpoint that is whole, and the newer ones that are not."""
        if or_last_step and (state := whole_state(self.last_step)):
            return state, []
        damaged: list[Path] = []
        for step in self._steps():
            if state := self._state(step):
                return state, damaged
            damaged.append(self.folder(step))
        return None, damaged

    @contextmanager
    def committing(
        self, state: dict[str, Any], keep: int, best: int | None = None
    ) -> Iterator[Path]:
        """Yield a folder for the tensors. Old checkpoints go only once this one is whole."""
        with written(self.folder(state["step"]), state) as folder:
            yield folder
        spared = {state["step"], best} & set(self._steps())
        others = [step for step in self._steps() if step < state["step"] and step not in spared]
        for step in others[max(0, keep - len(spared)) :]:
            if not foreign_files(self.folder(step)):  # Whoever put a file there means to keep it.
                remove_folder(self.folder(step))

    def take_last_step(self, step: int) -> None:
        """Makes it the checkpoint of this step, or removes it if it is another's."""
        if (whole_state(self.last_step) or {}).get("step") == step:
            discard(self.folder(step))
            self.last_step.rename(self.folder(step))
        discard(self.last_step)

    def is_whole(self, step: int) -> bool:
        return self._state(step) is not None

    def _state(self, step: int) -> dict[str, Any] | None:
        state = whole_state(self.folder(step))
        return state if state and state.get("step") == step else None

    def _steps(self) -> list[int]:
        names = (path.name for path in self._output.iterdir())
        matches = (re.fullmatch(r"checkpoint-([1-9]\d*)", name) for name in names)
        return sorted((int(match[1]) for match in matches if match), reverse=True)


@contextmanager
def written(target: Path, state: dict[str, Any]) -> Iterator[Path]:
    discard(target)  # Only a damaged one can be there: a whole one is resumed.
    with atomic_folder(target) as folder:
        yield folder
        files = {path.name: file_digest(path) for path in sorted(folder.iterdir())}
        versioned = {"format_version": CHECKPOINT_VERSION, **state, "files": files}
        write_json(folder / CHECKPOINT_STATE, versioned)


def discard(folder: Path) -> None:
    """Delete a checkpoint or a result. One that holds a user's file gets another name instead."""
    if foreign_files(folder):
        names = (folder.with_name(f"{folder.name}-kept-{number}") for number in itertools.count(1))
        folder.rename(next(name for name in names if not os.path.lexists(name)))
    else:
        remove_folder(folder)


def whole_state(folder: Path) -> dict[str, Any] | None:
    """None if any file of the checkpoint is missing or damaged."""
    try:
        state = read_json(folder / CHECKPOINT_STATE)
        if state["format_version"] <= CHECKPOINT_VERSION:
            is_whole = all(file_digest(folder / n) == d for n, d in state["files"].items())
            return state if is_whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    raise ConfigError(
        f"{folder} has format version {state['format_version']}, from a later release. "
        "Upgrade erniekit to resume it."
    )
