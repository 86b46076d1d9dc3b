"""What checkpoints and results record: the training state, the base model and the prompt.

A checkpoint has `state.json` (`CheckpointState`). A result has `erniekit.json`, its "note", which
says what it was tuned from and how to prompt it. Imports no Paddle.
"""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from erniekit import hub
from erniekit.config.config import default_settings
from erniekit.errors import ConfigError
from erniekit.hub import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CHECKPOINT_STATE,
    DEFAULT_HUB,
    NOTE,
    HubName,
    at_commit,
    qualified,
)
from erniekit.utils.files import file_digest, read_json, write_json

CHECKPOINT_VERSION = 1
RESULT_VERSION = 1
CHECKPOINT_WEIGHTS = "weights.safetensors"
#: The fields of `CheckpointState` that have another key in state.json.
_STATE_KEYS = {
    "metric_totals": "tallies",
    "eval_is_pending": "owes_evaluation",
    "model_identity": "model",
    "initial_adapter": "start",
    "prompt_defaults": "usual",
    "trainable": "tuning",
}
_PROMPT_KEYS = (
    "system",
    "chat_template_kwargs",
    "keep_special_tokens",
    "usual",
    "min_pixels",
    "max_pixels",
)


class BestStep(NamedTuple):
    """The best evaluated step so far. The field names are keys of state.json.

    `waited` counts the evaluations since. `rows` has a digest of each evaluation source, and is
    None in checkpoints of earlier releases.
    """

    metric: str
    greater_is_better: bool
    step: int
    value: float
    waited: int
    rows: list[str] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointState:
    """A checkpoint's state.json: all that a resume needs besides the tensors.

    A field has a default where checkpoints of earlier releases lack it.

    Attributes:
        schedule_step: The learning rate scheduler's step. It lags `step` after fp16 overflows.
        loss_scale: None unless the run is in fp16.
        reader: The data loader's position, and the identity of its data.
        metric_totals: The running sums of `MetricsLogger`.
        eval_is_pending: Whether a resumed run must first evaluate this step.
        base: The base model's hub name or absolute path.
        base_commit: The base's commit, if it is on a hub.
        model_identity: `ModelFiles.identity` of the base.
        model_digest: `ModelFiles.short_digest`, which the first release stored in place of
            `model_identity`. It is no longer written.
        initial_adapter: The adapter that the run started from, as `adapter_identity` gives it.
        scores: `Loss.scores_digest` of the training data.
        prompt_defaults: The prompt settings that the training data had in common.
        trainable: `TrainableSpec.state`. Without it, `settings` say what was trained.
        files: The digest of each other file in the checkpoint, by name.
    """

    step: int
    schedule_step: int
    loss_scale: float | None
    steps_at_loss_scale: int = 0
    reader: Mapping[str, Any]
    metric_totals: Mapping[str, Any]
    best: BestStep | None = None
    eval_is_pending: bool = False
    settings: Mapping[str, Any]
    packs_per_step: int
    base: str
    base_commit: str | None = None
    model_identity: Mapping[str, Any] | None = None
    model_digest: str | None = None
    initial_adapter: Mapping[str, str] | None = None
    scores: str | None = None
    prompt_defaults: Mapping[str, Any] | None = None
    trainable: Mapping[str, Any] | None = None
    compute_dtype: str = "float32"
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        stored = {_STATE_KEYS.get(name, name): value for name, value in vars(self).items()}
        if self.best:
            stored["best"] = self.best._asdict()
        if self.model_digest is None:
            del stored["model_digest"]
        return {"format_version": CHECKPOINT_VERSION, **stored}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "CheckpointState":
        """Parse the state.json of any release so far, and fill in what an earlier one lacks."""
        names = {_STATE_KEYS.get(f.name, f.name): f.name for f in dataclasses.fields(cls)}
        values = {name: stored[key] for key, name in names.items() if key in stored}
        # A setting that did not exist yet had its default.
        values["settings"] = default_settings() | stored["settings"]
        values["base"] = stored.get("base") or base_name(stored["settings"])
        if stored.get("best"):
            values["best"] = BestStep(**stored["best"])
        return cls(**values)

    @classmethod
    def read(cls, checkpoint: Path) -> "CheckpointState":
        """Read a checkpoint folder's state, without verifying its other files."""
        try:
            return cls.from_json(read_json(checkpoint / CHECKPOINT_STATE))
        except (KeyError, TypeError):
            raise ConfigError(f"{checkpoint} is damaged, or from a later release.") from None


class ModelPaths(NamedTuple):
    """Where a model's weights are: a base, and what tuning changed in it."""

    #: The hub name or folder of the full weights.
    base: str
    #: An adapter, or a checkpoint.
    adapter: Path | None = None

    @property
    def tokenizer(self) -> str:
        return hub.tokenizer_of(self.base, self.adapter)

    def __str__(self) -> str:
        return f"{self.adapter} on {self.base}" if self.adapter else self.base


def is_checkpoint(folder: Path) -> bool:
    return (folder / CHECKPOINT_STATE).is_file() and (folder / CHECKPOINT_WEIGHTS).is_file()


def write_note(
    folder: Path,
    base: Mapping[str, Any] | None,
    prompting: Mapping[str, Any],
    name: str = "",
    start: Mapping[str, str] | None = None,
) -> None:
    """Write a result's erniekit.json.

    `base` is the identity of the base model `name`, and `start` that of the initial adapter.
    """
    note = {"format_version": RESULT_VERSION, "base": base, "start": start, **prompting}
    on_hub = HubName.parse(name)
    note["base_commit"] = hub.commit_of(name)
    note["base_is_local"] = bool(name) and not on_hub
    if on_hub and on_hub.hub != DEFAULT_HUB:
        note["download_hub"] = on_hub.hub
    write_json(folder / NOTE, {key: value for key, value in note.items() if value})


def _read_note(folder: Path) -> dict[str, Any]:
    """Return a result's erniekit.json, or the same facts of a checkpoint. Empty without either."""
    if is_checkpoint(folder):
        state = CheckpointState.read(folder)
        note = {**state.settings, "base": state.model_identity, "base_commit": state.base_commit}
        return note | {"start": state.initial_adapter, "usual": state.prompt_defaults}
    note = read_json(folder / NOTE) if (folder / NOTE).is_file() else {}
    if note.get("format_version", 1) > RESULT_VERSION:
        raise ConfigError(f"{folder} was written by a later release. Upgrade erniekit to read it.")
    return note


def recorded_base(folder: Path) -> dict[str, Any] | None:
    """Return the base's identity. Other tools and the first release do not record it."""
    return _read_note(folder).get("base")


def recorded_start(folder: Path) -> dict[str, str] | None:
    """Return the identity of the adapter that the folder's run started from, if any."""
    return _read_note(folder).get("start")


def has_local_base(folder: Path) -> bool:
    """Whether the base was a folder. Once that has moved, a relative path looks like a hub name."""
    return bool(_read_note(folder).get("base_is_local"))


def prompting(*layers: Mapping[str, Any] | Path) -> dict[str, Any]:
    """Merge the settings that shape a prompt, from results' folders and configs. The last wins."""
    notes = [_read_note(layer) if isinstance(layer, Path) else layer for layer in layers]
    return {key: note[key] for note in notes for key in _PROMPT_KEYS if note.get(key)}


def find_run_state(folder: Path) -> CheckpointState | None:
    """Return the state of this checkpoint, or of a checkpoint that lies beside this result."""
    candidates = [folder]
    if (folder / NOTE).is_file() and re.fullmatch(r"(adapter|model)(-step-\d+)?", folder.name):
        candidates += [folder.parent / "last-step", *sorted(folder.parent.glob("checkpoint-*"))]
    return next(map(CheckpointState.read, filter(is_checkpoint, candidates)), None)


def adapter_identity(name: str, folder: Path) -> dict[str, str]:
    """Return what a run records of its initial adapter: the name and a digest of the weights."""
    weights = folder / (CHECKPOINT_WEIGHTS if is_checkpoint(folder) else ADAPTER_WEIGHTS)
    return {"name": name, "digest": file_digest(weights)}


def is_same_adapter(old: Mapping[str, str] | None, new: Mapping[str, str] | None) -> bool:
    """Compare two adapter identities by their weights, so that an adapter may move."""
    return (old or {}).get("digest") == (new or {}).get("digest")


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return the keys in which two model identities differ.

    A key that only one of them has is from another release, and is ignored.
    """
    return [key for key in old if key in new and old[key] != new[key]]


def locate(name: str | Path, base: str | None = None, *, if_moved: str | None = None) -> ModelPaths:
    """Find the model that a name means: a hub model, a folder, an adapter or a checkpoint.

    `base` replaces the base that an adapter names. `if_moved` does so only if that is gone.
    """
    folder = Path(name).expanduser()
    if not ((folder / ADAPTER_CONFIG).is_file() or is_checkpoint(folder)):
        return ModelPaths(str(name))
    if base:
        return ModelPaths(base, folder)
    recorded = recorded_base_name(folder)
    for candidate in filter(None, (recorded, if_moved)):
        if not os.path.isabs(candidate) or os.path.isdir(candidate):
            return ModelPaths(candidate, folder)
    raise ConfigError(
        f"The base of {folder} is no longer in {recorded}. "
        "Say where it is now, with model_name_or_path=FOLDER."
    )


def base_name(settings: Mapping[str, Any]) -> str:
    """Return the base model that stored settings name, with its hub and revision."""
    return qualified(
        *(settings.get(k) or "" for k in ("model_name_or_path", "download_hub", "revision"))
    )


def lasting(base: str) -> str:
    """Return a name of the model that holds from any working directory."""
    return base if HubName.parse(base) else os.path.abspath(os.path.expanduser(base))


def with_tuned_commit(base: str, result: Path) -> str:
    """Pin a base on a hub to the commit that this result or checkpoint was tuned from."""
    commit = None
    if note := _read_note(result):
        commit = note.get("base_commit") or hub.earliest_commit(base)
    return at_commit(base, commit)


def recorded_base_name(folder: Path) -> str:
    """Return the base model that an adapter or a checkpoint names."""
    if is_checkpoint(folder):
        return with_tuned_commit(CheckpointState.read(folder).base, folder)
    config = read_json(folder / ADAPTER_CONFIG)
    if not (recorded := config.get("base_model_name_or_path")):
        raise ConfigError(f"The adapter {folder} names no base model. Add model_name_or_path=NAME.")
    name = qualified(recorded, _read_note(folder).get("download_hub"), config.get("revision"))
    return with_tuned_commit(name, folder)
