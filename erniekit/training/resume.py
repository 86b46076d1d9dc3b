"""Decide whether the run in `output_dir` is finished, to be resumed or extended, or another."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erniekit import hub
from erniekit.checkpoint import provenance
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.checkpoint.provenance import base_of, named_base
from erniekit.checkpoint.run_dir import RunDir
from erniekit.config import FinetuningArguments, ModelArguments
from erniekit.config.arguments import SECTIONS
from erniekit.config.config import default_settings, public_settings
from erniekit.config.validators import QUANTISED, Mark, marked
from erniekit.data.batching.loader import BatchLoader
from erniekit.data.batching.state import check_resumable
from erniekit.distributed import ParallelDims
from erniekit.errors import ConfigError, ErnieKitError
from erniekit.hub import HubName
from erniekit.training import run_dir_writer
from erniekit.training.events import EventEmitter
from erniekit.training.trackers import TrackedRun, Trackers
from erniekit.utils.files import read_json
from erniekit.utils.text import counted, some_of

# WAS-MODULE-DOC Whether a folder's run is this one: finished, to be resumed, or another that is in
# the way.


_CIRCUMSTANCES, _FIXED, _STEP_SIZE = (
    marked(mark, *SECTIONS).keys() for mark in (Mark.CIRCUMSTANCE, Mark.FIXED, Mark.STEP_SIZE)
)
#: A run that was stored before a setting existed had its default.
_LATER_DEFAULTS = default_settings()
_LENGTHS = {"max_steps", "num_train_epochs"}
_START_ANEW = "start anew with another output_dir or with overwrite_output_dir=true."


@dataclass(frozen=True, kw_only=True)
class RunIdentity:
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


def base_commit(folder: RunDir, base: str, adapter: str | None, *, replaces: bool) -> str | None:
    """The commit at which to load a base model from a hub. None for a local folder.

    A resumed run keeps the commit that it began with, and so does an initial adapter's base. A
    new run takes the newest.
    """
    with contextlib.suppress(ConfigError):  # What is damaged or missing is reported later.
        goes_on = folder.holds_a_run and folder.progress() and not (replaces and folder.result)
        if goes_on and base_of(folder.settings()) == base:
            return folder.mark().get("base_commit") or hub.earliest_commit(base)
        if adapter and (start := HubName.parse(named_base(hub.adapter_folder(adapter)))):
            name = HubName.parse(base)
            if name and not name.revision and name[:2] == start[:2]:
                return hub.commit_of(str(start))
    return hub.commit_of(base)


def is_finished(folder: RunDir, settings: Mapping[str, Any]) -> bool:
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


def steps_to_outgrow(folder: RunDir, settings: Mapping[str, Any]) -> int:
    """Those of a finished run that is given another length, or 0."""
    is_given = folder.result and _changed_settings(folder.settings(), settings).keys() & _LENGTHS
    return folder.metrics.latest().get("step", 1) if is_given else 0


def no_longer(folder: RunDir, steps: int) -> ConfigError:
    return _another_run(
        folder,
        f"with other settings: it has {counted(steps, 'step')}, and max_steps and "
        "num_train_epochs ask for no more",
    )


def check_patience(folder: RunDir, state: Mapping[str, Any], steps: int, patience: int) -> None:
    """Of a finished run that is to be made longer. One that reached its end has that state."""
    if state.get("step") != steps or (state.get("best") or {}).get("waited", 0) >= patience:
        raise ConfigError(
            f"The run in {folder.path} stopped early, or has not kept its last step, so more steps "
            "would change nothing. Train its result in a new output_dir, with adapter_name_or_path "
            "or model_name_or_path."
        )


def check_same_basis(
    folder: RunDir,
    stream: BatchLoader,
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


def selection_data(run: FinetuningArguments, held_out: Iterable[BatchLoader]) -> list[str]:
    """The digests of the evaluation files, if they decide which step becomes the result."""
    if not (run.load_best_model_at_end or run.early_stopping_patience):
        return []
    return [source["files"] for stream in held_out for source in stream.dataset.identity()]


def check_same_selection(folder: RunDir, now: list[str]) -> None:
    if (then := folder.mark().get("selection_data")) and then != now:
        raise _another_run(folder, "whose result was chosen on other evaluation data")


def find_checkpoint(
    folder: RunDir, origin: RunIdentity, stream: BatchLoader, warn: Callable[[str], None]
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
    check_resumable(changed_data)
    if broken:
        warn(f"{broken} is missing or damaged, so the result is saved again.")
    for path in damaged:
        warn(f"{path} is incomplete or damaged, and is passed over.")
    return state


def find_own_progress(
    folder: RunDir, origin: RunIdentity, stream: BatchLoader, warn: Callable[[str], None]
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


def changes_since(state: Mapping[str, Any], origin: RunIdentity) -> dict[str, tuple[Any, Any]]:
    """The settings that differ from a checkpoint's, with their old and new values."""
    changed = _changed_settings(state["settings"], origin.settings)
    changed = {key: values for key, values in changed.items() if key not in _STEP_SIZE}
    is_in_packs = not origin.settings["samples_per_step"]
    if is_in_packs and state["packs_per_step"] != origin.packs_per_step:
        changed["packs per step"] = state["packs_per_step"], origin.packs_per_step
    return changed


def _broken_basis(
    state: Mapping[str, Any], origin: RunIdentity, *, has_same_data: bool
) -> list[str]:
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


def _another_run(folder: RunDir, difference: str) -> ConfigError:
    return ConfigError(
        f"{folder.path} holds a finished run {difference}. "
        "Choose another output_dir, or replace it with overwrite_output_dir=true."
    )


# WAS-MODULE-DOC A run's dealings with its folder: find it finished, go on from it, make it longer,
# or begin.


class ResumeManager:
    """Every rank makes one and calls its methods. Only rank 0 has a claim."""

    def __init__(
        self,
        folder: RunDir,
        claim: run_dir_writer.RunDirLock | None,
        voice: EventEmitter,
        *,
        model: ModelArguments,
        run: FinetuningArguments,
        settings: Mapping[str, Any],
    ) -> None:
        """`settings` have the defaults of the run that is in the folder, if there is one."""
        self._folder, self._claim, self._voice = folder, claim, voice
        self._model, self._run = model, run
        self.is_finished = False
        #: The steps of the finished run in the folder, if that is being made longer.
        self._outgrown = 0
        if not run.overwrite_output_dir:
            self.is_finished, self._outgrown = ParallelDims.from_env().from_first_rank(
                lambda: (
                    is_finished(folder, settings),
                    steps_to_outgrow(folder, settings),
                )
            )
        elif claim:
            claim.check_replaceable(model.base, model.adapter)

    @property
    def is_made_longer(self) -> bool:
        return self._outgrown > 0

    def confirm_finished(
        self, stream: BatchLoader, held_out: list[BatchLoader], scores: str | None
    ) -> None:
        self._check_same_basis(stream, scores)
        now = selection_data(self._run, held_out)
        ParallelDims.from_env().from_first_rank(lambda: check_same_selection(self._folder, now))
        result = self._folder.result
        self._voice.note(
            f"This run is already finished: see {result}. To go on, raise num_train_epochs or "
            "max_steps. To redo it, add overwrite_output_dir=true."
        )

    def _check_same_basis(self, stream: BatchLoader, scores: str | None) -> None:
        ParallelDims.from_env().from_first_rank(
            lambda: check_same_basis(
                self._folder,
                stream,
                lambda: ModelFiles(self._model.base).identity,
                self._model.adapter,
                scores,
            )
        )

    def resume(self, origin: RunIdentity, stream: BatchLoader) -> dict[str, Any]:
        """The checkpoint's state, or nothing. Moves the stream there."""
        if self._outgrown:
            self._check_same_basis(stream, origin.scores)
        find = find_own_progress if self._run.overwrite_output_dir else find_checkpoint
        state = ParallelDims.from_env().from_first_rank(
            lambda: find(self._folder, origin, stream, self._voice.warn)
        )
        if self._outgrown and (patience := self._run.early_stopping_patience):
            check_patience(self._folder, state or {}, self._outgrown, patience)
        if state:
            if warning := stream.restore(state["reader"]):
                self._voice.warn(warning)
            if changed := changes_since(state, origin).items():
                listed = ", ".join(f"{key} ({old} to {new})" for key, (old, new) in changed)
                self._voice.warn(f"Changed since the checkpoint: {listed}.")
        return state or {}

    def check_length(self, steps: int) -> None:
        if steps <= self._outgrown:
            raise no_longer(self._folder, self._outgrown)

    def begin(
        self, origin: RunIdentity, chosen: Iterable[str], streams: list[BatchLoader], done: int
    ) -> run_dir_writer.RunDirWriter | None:
        if self._claim is None:
            return None
        self._claim.go_on_from(done)
        folder, replaces = self._folder, not done and self._run.overwrite_output_dir
        skipped = run_dir_writer.skipped_rows(stream.dataset for stream in streams)
        if self._outgrown:
            aside = self._claim.set_result_aside()
            self._voice.note(
                f"The run is made longer, at the longer run's rates. Its result so far is {aside}."
                + " It has no checkpoint, so it starts at step 1." * (not done)
            )
        mark = {
            "scores": origin.scores,
            "base_commit": origin.base_commit,
            "selection_data": selection_data(self._run, streams[1:]),
        }
        state = streams[0].state()
        writer = self._claim.begin(origin.settings, chosen, state, skipped, mark, anew=replaces)
        if skipped:
            self._voice.note(
                f"The rows that are not trained whole are listed in {folder.skipped_file}."
            )
        if (replaces or self._outgrown) and folder.export.exists():
            self._voice.note(f"{folder.export} is from the earlier run, and is left as it is.")
        return writer

    def trackers(
        self, writer: run_dir_writer.RunDirWriter, settings: Mapping[str, Any], done: int
    ) -> Trackers:
        folder, run = self._folder, self._run
        folders = {n: Path(run.logging_dir or folder.charts[n]).expanduser() for n in run.report_to}
        name, identity = folder.path.resolve().name, writer.tracking_id(anew=not done)
        own = TrackedRun(name, identity, public_settings(settings))
        return Trackers(folders, own, self._voice.warn)
