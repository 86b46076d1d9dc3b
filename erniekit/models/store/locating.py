"""Finding the model that a name means: a hub model, a folder, an adapter or a checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from erniekit import hub
from erniekit.errors import ConfigError
from erniekit.files import read_json
from erniekit.hub import ADAPTER_CONFIG, CHECKPOINT_STATE
from erniekit.hubs.commits import at_commit
from erniekit.hubs.names import HubName, qualified
from erniekit.models.store import provenance


class Located(NamedTuple):
    #: The hub name or folder of the full weights.
    base: str
    #: What tuning changed in them: an adapter, or a checkpoint.
    adapter: Path | None = None

    @property
    def tokenizer(self) -> str:
        return hub.tokenizer_of(self.base, self.adapter)

    def __str__(self) -> str:
        return f"{self.adapter} on {self.base}" if self.adapter else self.base


def locate(name: str | Path, base: str | None = None, *, if_moved: str | None = None) -> Located:
    """`base` replaces the model that an adapter names, and `if_moved` does so if that is gone."""
    folder = Path(name).expanduser()
    if not ((folder / ADAPTER_CONFIG).is_file() or provenance.is_checkpoint(folder)):
        return Located(str(name))
    if base:
        return Located(base, folder)
    recorded = named_base(folder)
    for candidate in filter(None, (recorded, if_moved)):
        if not os.path.isabs(candidate) or os.path.isdir(candidate):
            return Located(candidate, folder)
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
    return at_commit(base, provenance.base_commit(result, base))


def named_base(folder: Path) -> str:
    if provenance.is_checkpoint(folder):
        state = read_json(folder / CHECKPOINT_STATE)
        return as_tuned(state.get("base") or base_of(state["settings"]), folder)
    description = read_json(folder / ADAPTER_CONFIG)
    if not (recorded := description.get("base_model_name_or_path")):
        raise ConfigError(f"The adapter {folder} names no base model. Add model_name_or_path=NAME.")
    name = qualified(recorded, provenance.recorded_hub(folder), description.get("revision"))
    return as_tuned(name, folder)
