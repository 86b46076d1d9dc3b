"""Whether a run goes on from a checkpoint, and what may have changed since."""

import contextlib
from typing import Any

from erniekit import distributed
from erniekit.config import Config
from erniekit.config.arguments import SECTIONS
from erniekit.config.section import Mark, marked
from erniekit.errors import ConfigError
from erniekit.messages import some_of
from erniekit.readers.base import BaseReader
from erniekit.runs import checkpoints
from erniekit.runs import folder as output
from erniekit.training.journal import say


def resume(config: Config, reader: BaseReader, model_digest: str) -> dict[str, Any] | None:
    """Find the checkpoint to go on from, and move the reader there."""
    state = distributed.exchange(_newest(config) if distributed.rank() == 0 else None)[0]
    if state is None:
        return None
    changed = output.changed_settings(state["settings"], config)
    for key in marked(Mark.STEP_SIZE, *SECTIONS):
        changed.pop(key, None)
    if (packs := reader.as_stream().geometry.packs_per_step) != state["packs_per_step"]:
        changed["packs per step"] = state["packs_per_step"], packs
    fixed = [key for key in marked(Mark.FIXED, *SECTIONS) if key in changed]
    if state["model_digest"] != model_digest:
        fixed.append("model_name_or_path")

    if config.finetuning.overwrite_output_dir:
        # The very same command, run again after a kill, must not delete its own progress.
        same_data = state["reader"]["fingerprint"] == reader.state_dict()["fingerprint"]
        if changed or fixed or not (same_data and state["settings"]["overwrite_output_dir"]):
            return None
    if fixed:
        raise ConfigError(
            f"Cannot resume the run in {config.finetuning.output_dir}, because this changed: "
            f"{some_of(fixed)}. Put it back, or start anew with another output_dir or with "
            "overwrite_output_dir=true."
        )
    reader.load_state_dict(state["reader"])
    if changed:
        listed = ", ".join(f"{key} ({old} to {new})" for key, (old, new) in changed.items())
        say(f"Changed since the checkpoint: {listed}.")
    return state


def _newest(config: Config) -> dict[str, Any] | None:
    folder = output.output_folder(config)
    if not config.finetuning.overwrite_output_dir:
        return checkpoints.newest(folder)
    with contextlib.suppress(ConfigError):  # What cannot be read is to be replaced anyway.
        return None if output.result_in(folder) else checkpoints.newest(folder)
    return None
