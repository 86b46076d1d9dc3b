"""Checkpoint folders: committing, finding and rotating them. Imports no Paddle.

checkpoint-N/
  state.json             format version, step, reader state, settings, and each file's digest
  weights.safetensors    the trained parameters by layer path: with LoRA, only the adapter
  moment1.safetensors    and so on, one file for each kind of optimizer state
  reference.safetensors  DPO only: the reference log-probabilities
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from erniekit.errors import ConfigError, ErnieKitError
from erniekit.files import atomic_folder, file_digest, read_json, remove_folder, write_json

CHECKPOINT_VERSION = 1
_STATE = "state.json"
_log = logging.getLogger("erniekit")


@contextmanager
def committing(output: Path, state: dict[str, Any], keep: int) -> Iterator[Path]:
    """Yield a folder for the tensors. Old checkpoints go only once this one is whole."""
    target = folder_of(output, state["step"])
    try:
        remove_folder(target)  # Only a damaged one can be there: a whole one is resumed.
        with atomic_folder(target) as folder:
            yield folder
            files = {path.name: file_digest(path) for path in sorted(folder.iterdir())}
            write_json(
                folder / _STATE, {"format_version": CHECKPOINT_VERSION, **state, "files": files}
            )
    except OSError as error:
        raise ErnieKitError(
            f"Cannot save {target}: {error.strerror}. Earlier checkpoints are intact. "
            "Free some disk space, and run the same command again to resume."
        ) from None
    for step in [step for step in _steps(output) if step <= state["step"]][keep:]:
        remove_folder(folder_of(output, step))


def newest(output: Path) -> dict[str, Any] | None:
    """The state of the newest checkpoint that is whole."""
    for step in _steps(output):
        folder = folder_of(output, step)
        try:
            state = read_json(folder / _STATE)
            is_later = state["format_version"] > CHECKPOINT_VERSION
            if not is_later and all(
                file_digest(folder / n) == d for n, d in state["files"].items()
            ):
                return state
        except (OSError, ValueError, KeyError):
            is_later = False
        if is_later:
            raise ConfigError(
                f"{folder} has format version {state['format_version']}, from a later release. "
                "Upgrade erniekit to resume it."
            )
        _log.warning("%s is incomplete or damaged, and is passed over.", folder)
    return None


def folder_of(output: Path, step: int) -> Path:
    return output / f"checkpoint-{step}"


def _steps(output: Path) -> list[int]:
    matches = (re.fullmatch(r"checkpoint-([1-9]\d*)", path.name) for path in output.iterdir())
    return sorted((int(match[1]) for match in matches if match), reverse=True)
