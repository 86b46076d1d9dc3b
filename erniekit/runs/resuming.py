"""Whether a folder's run is this one: finished, to be resumed, or another that is in the way."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from erniekit import hub
from erniekit.config.arguments import SECTIONS, FinetuningArguments
from erniekit.config.config import default_settings
from erniekit.config.section import Mark, marked
from erniekit.config.values import QUANTISED
from erniekit.data.batches import reader_state
from erniekit.data.batches.stream import Stream
from erniekit.errors import ConfigError, ErnieKitError
from erniekit.files import read_json
from erniekit.hubs import commits
from erniekit.hubs.names import HubName
from erniekit.messages import counted, some_of
from erniekit.models.store import provenance
from erniekit.models.store.locating import base_of, named_base
from erniekit.runs.folder import RunFolder

_CIRCUMSTANCES, _FIXED, _STEP_SIZE = (
    marked(mark, *SECTIONS).keys() for mark in (Mark.CIRCUMSTANCE, Mark.FIXED, Mark.STEP_SIZE)
)
#: A run that was stored before a setting existed had its default.
_LATER_DEFAULTS = default_settings()
_LENGTHS = {"max_steps", "num_train_epochs"}
_START_ANEW = "start anew with another output_dir or with overwrite_output_dir=true."


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What a run is made from. Its checkpoints record this."""

    settings: Mapping[str, Any]
    packs_per_step: int
    #: `ModelFiles.identity` and `ModelFiles.short_digest`.
    model: Mapping[str, Any]
    model_digest: str
    #: The adapter that it goes on from, as `provenance.start_of` gives it.
    start: Mapping[str, str] | None
    #: `Loss.scores_digest` of the training data.
    scores: str | None
    #: Of a base that is on a hub.
    base_commit: str | None


def base_commit(folder: RunFolder, base: str, adapter: str | None, *, replaces: bool) -> str | None:
    """The commit at which to load a base model from a hub. None for a local folder.

    A resumed run keeps the commit that it began with, and so does an initial adapter's base. A
    new run takes the newest.
    """
    with contextlib.suppress(ConfigError):  # What is damaged or missing is reported later.
        goes_on = folder.holds_a_run and folder.progress() and not (replaces and folder.result)
        if goes_on and base_of(folder.settings()) == base:
            return folder.mark().get("base_commit") or commits.earliest_commit(base)
        if adapter and (start := HubName.parse(named_base(hub.adapter_folder(adapter)))):
            name = HubName.parse(base)
            if name and not name.revision and name[:2] == start[:2]:
                return commits.commit_of(str(start))
    return commits.commit_of(base)


def is_finished(folder: RunFolder, settings: Mapping[str, Any]) -> bool:
    """Whether this run has its result, whole. Raises if the result is another run's."""
    if folder.result is None:
        return False
    changed = _changed_settings(folder.settings(), settings)
    if not folder.mark():
        # An earlier release ignored fields that `columns` must now leave out. If the setting
        # changes the rows, `check_same_basis` finds that.
        changed.pop("columns", None)
    if changed.keys() - _LENGTHS:
        raise _another_run(folder, f"with other settings ({some_of(changed)})")
    return not changed and folder.damage_to_result() is None


def steps_to_outgrow(folder: RunFolder, settings: Mapping[str, Any]) -> int:
    """Those of a finished run that is given another length, or 0."""
    is_given = folder.result and _changed_settings(folder.settings(), settings).keys() & _LENGTHS
    return folder.metrics.latest().get("step", 1) if is_given else 0


def no_longer(folder: RunFolder, steps: int) -> ConfigError:
    return _another_run(
        folder,
        f"with other settings: it has {counted(steps, 'step')}, and max_steps and "
        "num_train_epochs ask for no more",
    )


def check_patience(folder: RunFolder, state: Mapping[str, Any], steps: int, patience: int) -> None:
    """Of a finished run that is to be made longer. One that reached its end has that state."""
    if state.get("step") != steps or (state.get("best") or {}).get("waited", 0) >= patience:
        raise ConfigError(
            f"The run in {folder.path} stopped early, or has not kept its last step, so more steps "
            "would change nothing. Train its result in a new output_dir, with adapter_name_or_path "
            "or model_name_or_path."
        )


def check_same_basis(
    folder: RunFolder,
    stream: Stream,
    identify_model: Callable[[], Mapping[str, Any]],
    adapter: str | None,
    scores: str | None,
) -> None:
    """Raise if the finished run was made from other data or another model."""
    assert folder.result is not None
    earlier = read_json(folder.reader_file) if folder.reader_file.exists() else stream.state()
    changed = stream.changes_since(earlier) or _changed_scores(folder.mark().get("scores"), scores)
    if not changed and (base := provenance.recorded_base(folder.result)):
        changed = _changed_model(provenance.differences(base, identify_model()))
    if adapter:
        start = provenance.start_of(adapter, hub.adapter_folder(adapter))
        changed += _changed_start(provenance.recorded_start(folder.result), start)
    if changed:
        raise _another_run(folder, f"from before this changed: {some_of(changed)}")


def selection_data(run: FinetuningArguments, held_out: Iterable[Stream]) -> list[str]:
    """The digests of the evaluation files, if they decide which step becomes the result."""
    if not (run.load_best_model_at_end or run.early_stopping_patience):
        return []
    return [source["files"] for stream in held_out for source in stream.dataset.identity()]


def check_same_selection(folder: RunFolder, now: list[str]) -> None:
    if (then := folder.mark().get("selection_data")) and then != now:
        raise _another_run(folder, "whose result was chosen on other evaluation data")


def find_checkpoint(
    folder: RunFolder, origin: Origin, stream: Stream, warn: Callable[[str], None]
) -> dict[str, Any] | None:
    """The state to go on from, or None for a start at step 1."""
    changed = (
        _changed_settings(folder.settings(), origin.settings)
        if folder.checkpoints.last_step.exists()
        else {}
    )
    # Whoever has removed the result for another reason means to go back, or to start anew.
    goes_on = bool(folder.result or (changed and changed.keys() <= _LENGTHS))
    state, damaged = folder.checkpoints.newest(or_last_step=goes_on)
    broken = folder.result and folder.damage_to_result()
    if state is None:
        if lost := [broken, *damaged] if broken else damaged:
            raise ErnieKitError(
                f"{some_of(map(str, lost))} {'are' if lost[1:] else 'is'} incomplete or damaged, "
                f"and no whole checkpoint is left to go on from. Restore a copy, or {_START_ANEW}"
            )
        return None
    changed_data = stream.changes_since(state["reader"])
    if fixed := _broken_basis(state, origin, has_same_data=not changed_data):
        raise ConfigError(
            f"Cannot resume the run in {folder.path}, because this changed: {some_of(fixed)}. "
            f"Put it back, or {_START_ANEW}"
        )
    reader_state.check_resumable(changed_data)
    if broken:
        warn(f"{broken} is missing or damaged, so the result is saved again.")
    for path in damaged:
        warn(f"{path} is incomplete or damaged, and is passed over.")
    return state


def find_own_progress(
    folder: RunFolder, origin: Origin, stream: Stream, warn: Callable[[str], None]
) -> dict[str, Any] | None:
    """Under `overwrite_output_dir`: the very same command, run again after a kill, goes on."""
    with contextlib.suppress(ConfigError):  # What cannot be read is to be replaced anyway.
        state, damaged = (None, []) if folder.result else folder.checkpoints.newest()
        for path in damaged:
            warn(f"{path} is incomplete or damaged, and is passed over.")
        if state and state["settings"]["overwrite_output_dir"]:
            changed = stream.changes_since(state["reader"]) or changes_since(state, origin)
            if not changed and not _broken_basis(state, origin, has_same_data=True):
                return state
    return None


def changes_since(state: Mapping[str, Any], origin: Origin) -> dict[str, tuple[Any, Any]]:
    """The settings that differ from a checkpoint's, with their old and new values."""
    changed = _changed_settings(state["settings"], origin.settings)
    changed = {key: values for key, values in changed.items() if key not in _STEP_SIZE}
    is_in_packs = not origin.settings["samples_per_step"]
    if is_in_packs and state["packs_per_step"] != origin.packs_per_step:
        changed["packs per step"] = state["packs_per_step"], origin.packs_per_step
    return changed


def _broken_basis(state: Mapping[str, Any], origin: Origin, *, has_same_data: bool) -> list[str]:
    if "model" in state:
        model = provenance.differences(state["model"], origin.model)
    else:
        model = ["weights"] * (state["model_digest"] != origin.model_digest)
    fixed = [key for key in changes_since(state, origin) if key in _FIXED]
    kinds = {state["settings"].get("compute_type"), origin.settings["compute_type"]}
    # The references are those of the weights as they were rounded then.
    if len(kinds) > 1 and kinds & {*QUANTISED} and "reference.safetensors" in state["files"]:
        fixed.append("compute_type")
    if has_same_data:  # Other rows have other scores too, and are named by themselves.
        fixed += _changed_scores(state.get("scores"), origin.scores)
    return fixed + _changed_model(model) + _changed_start(state.get("start"), origin.start)


def _changed_scores(then: str | None, now: str | None) -> list[str]:
    return ["the rows' scores, which offset_alpha reads"] if then and now and then != now else []


def _changed_start(then: Mapping[str, str] | None, now: Mapping[str, str] | None) -> list[str]:
    return [] if provenance.is_same_start(then, now) else ["adapter_name_or_path (its weights)"]


def _changed_model(differences: list[str]) -> list[str]:
    return [f"model_name_or_path (its {some_of(differences)})"] if differences else []


def _changed_settings(
    then: Mapping[str, Any], now: Mapping[str, Any]
) -> dict[str, tuple[Any, Any]]:
    then = {**_LATER_DEFAULTS, **then}
    return {
        key: (then[key], value)
        for key, value in now.items()
        if key in then and then[key] != value and key not in _CIRCUMSTANCES
    }


def _another_run(folder: RunFolder, difference: str) -> ConfigError:
    return ConfigError(
        f"{folder.path} holds a finished run {difference}. "
        "Choose another output_dir, or replace it with overwrite_output_dir=true."
    )
