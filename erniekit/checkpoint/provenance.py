"""Which base model and prompt a result was tuned with, and where that base is."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from erniekit import hub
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
from erniekit.utils.text import some_of

# WAS-MODULE-DOC The note in a run's result that says what it was tuned from, and how to prompt it.


RESULT_VERSION = 1
CHECKPOINT_WEIGHTS = "weights.safetensors"
_PROMPTING = (
    "system",
    "chat_template_kwargs",
    "keep_special_tokens",
    "usual",
    "min_pixels",
    "max_pixels",
)


def write_note(
    folder: Path,
    base: Mapping[str, Any] | None,
    prompting: Mapping[str, Any],
    name: str = "",
    start: Mapping[str, str] | None = None,
) -> None:
    """`base` is the identity of the model that `name` means."""
    note = {"format_version": RESULT_VERSION, "base": base, "start": start, **prompting}
    on_hub = HubName.parse(name)
    note["base_commit"] = hub.commit_of(name)
    note["base_is_local"] = bool(name) and not on_hub
    if on_hub and on_hub.hub != DEFAULT_HUB:
        note["download_hub"] = on_hub.hub
    write_json(folder / NOTE, {key: value for key, value in note.items() if value})


def recorded_base(folder: Path) -> dict[str, Any] | None:
    """The identity of the base, which others' folders and our earliest do not record."""
    return _note(folder).get("base")


def earliest_record(folder: Path) -> dict[str, Any]:
    """For a result or checkpoint without `base`: what a checkpoint of its run knows of that."""
    candidates = [folder] if is_checkpoint(folder) else []
    if (folder / NOTE).is_file() and re.fullmatch(r"(adapter|model)(-step-\d+)?", folder.name):
        candidates += [folder.parent / "last-step", *sorted(folder.parent.glob("checkpoint-*"))]
    return next((read_json(one / CHECKPOINT_STATE) for one in candidates if is_checkpoint(one)), {})


def start_of(name: str, folder: Path) -> dict[str, str]:
    """What is recorded of the adapter that a run goes on from."""
    weights = folder / (CHECKPOINT_WEIGHTS if is_checkpoint(folder) else ADAPTER_WEIGHTS)
    return {"name": name, "digest": file_digest(weights)}


def recorded_start(folder: Path) -> dict[str, str] | None:
    return _note(folder).get("start")


def is_same_start(then: Mapping[str, str] | None, now: Mapping[str, str] | None) -> bool:
    """Wherever it lies."""
    return (then or {}).get("digest") == (now or {}).get("digest")


def base_commit(folder: Path, base: str) -> str | None:
    """Where `base` is a hub name, the commit of it that one of our results was tuned from."""
    if not (note := _note(folder)):
        return None
    return note.get("base_commit") or hub.earliest_commit(base)


def has_local_base(folder: Path) -> bool:
    """Once it has moved, a relative path looks like a hub name."""
    return bool(_note(folder).get("base_is_local"))


def recorded_hub(folder: Path) -> str | None:
    return _note(folder).get("download_hub")


def prompting(*layers: Mapping[str, Any] | Path) -> dict[str, Any]:
    """The settings that shape a prompt, from results' folders and from configs. The last wins."""
    notes = [_note(layer) if isinstance(layer, Path) else layer for layer in layers]
    return {key: note[key] for note in notes for key in _PROMPTING if note.get(key)}


def is_checkpoint(folder: Path) -> bool:
    return (folder / CHECKPOINT_STATE).is_file() and (folder / CHECKPOINT_WEIGHTS).is_file()


def _note(folder: Path) -> dict[str, Any]:
    if is_checkpoint(folder):
        state = read_json(folder / CHECKPOINT_STATE)
        own = {key: state.get(key) for key in ("usual", "start", "base_commit")}
        return state["settings"] | own | {"base": state.get("model")}
    note = read_json(folder / NOTE) if (folder / NOTE).is_file() else {}
    if note.get("format_version", 1) > RESULT_VERSION:
        raise ConfigError(f"{folder} was written by a later release. Upgrade erniekit to read it.")
    return note


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Between two identities. What only one of them knows is from another release."""
    return [key for key in then if key in now and then[key] != now[key]]


def changed_base(folder: Path, base: str, changed: list[str]) -> ConfigError:
    return ConfigError(
        f"{folder} was tuned from another model than {base} is now: its base has changed "
        f"({some_of(changed)}). Name the original with model_name_or_path=..., or train again. "
        + f"To use this one all the same, delete {folder / NOTE}."
        * (not is_checkpoint(folder))
    )


class ModelPaths(NamedTuple):
    """Finding the model that a name means: a hub model, a folder, an adapter or a checkpoint."""

    #: The hub name or folder of the full weights.
    base: str
    #: What tuning changed in them: an adapter, or a checkpoint.
    adapter: Path | None = None

    @property
    def tokenizer(self) -> str:
        return hub.tokenizer_of(self.base, self.adapter)

    def __str__(self) -> str:
        return f"{self.adapter} on {self.base}" if self.adapter else self.base


def locate(name: str | Path, base: str | None = None, *, if_moved: str | None = None) -> ModelPaths:
    """`base` replaces the model that an adapter names, and `if_moved` does so if that is gone."""
    folder = Path(name).expanduser()
    if not ((folder / ADAPTER_CONFIG).is_file() or is_checkpoint(folder)):
        return ModelPaths(str(name))
    if base:
        return ModelPaths(base, folder)
    recorded = named_base(folder)
    for candidate in filter(None, (recorded, if_moved)):
        if not os.path.isabs(candidate) or os.path.isdir(candidate):
            return ModelPaths(candidate, folder)
    raise ConfigError(
        f"The base of {folder} is no longer in {recorded}. "
        "Say where it is now, with model_name_or_path=FOLDER."
    )


def base_of(settings: Mapping[str, Any]) -> str:
    return qualified(
        *(settings.get(k) or "" for k in ("model_name_or_path", "download_hub", "revision"))
    )


def lasting(base: str) -> str:
    """A name of it that holds from any working directory."""
    return base if HubName.parse(base) else os.path.abspath(os.path.expanduser(base))


def as_tuned(base: str, result: Path) -> str:
    """The base's name, with the commit that the result was tuned from if it is on a hub."""
    return at_commit(base, base_commit(result, base))


def named_base(folder: Path) -> str:
    if is_checkpoint(folder):
        state = read_json(folder / CHECKPOINT_STATE)
        return as_tuned(state.get("base") or base_of(state["settings"]), folder)
    description = read_json(folder / ADAPTER_CONFIG)
    if not (recorded := description.get("base_model_name_or_path")):
        raise ConfigError(f"The adapter {folder} names no base model. Add model_name_or_path=NAME.")
    name = qualified(recorded, recorded_hub(folder), description.get("revision"))
    return as_tuned(name, folder)
