"""Whether an adapter or a result is being used with the model that it was tuned from."""

import contextlib
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from erniekit.errors import ConfigError
from erniekit.files import read_json
from erniekit.hub import ADAPTER_CONFIG
from erniekit.hubs import commits
from erniekit.hubs.names import HubName
from erniekit.messages import printable
from erniekit.models.store import provenance
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.locating import lasting


def check_base(result: Path, base: ModelFiles) -> None:
    """Raise if the result was tuned from another model, by whatever is recorded of that."""
    state = provenance.earliest_record(result)
    if recorded := provenance.recorded_base(result) or state.get("model"):
        changed = provenance.differences(recorded, base.identity)
    elif state:
        changed = ["weights"] * (state["model_digest"] != base.short_digest())
    else:
        return _check_named_base(result, base) if (result / ADAPTER_CONFIG).is_file() else None
    if changed:
        raise provenance.changed_base(result, base.name, changed)


def _check_named_base(adapter: Path, base: ModelFiles) -> None:
    """An adapter of `peft` has only its base's name."""
    named = read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path") or ""
    theirs, ours = HubName.parse(named), HubName.parse(base.name)
    if theirs and ours:  # Mirrors, and copies that `bitsandbytes` quantised, have the same model.
        is_another = _model_name(theirs) != _model_name(ours)
    elif lasting(named) != lasting(base.name) and (identity := _identity_at_hand(named)):
        is_another = bool(provenance.differences(identity, base.identity))
    else:
        is_another = False
        logging.getLogger("erniekit").warning(
            "%s",
            printable(
                f"{adapter} records nothing of its base but the name {named!r}, so {base.name} "
                "cannot be checked against it."
            ),
        )
    if is_another:
        raise ConfigError(
            f"{adapter} was tuned from {named}, and {base.name} is another model. Name that one in "
            "model_name_or_path. To use this one all the same, put it into "
            f"base_model_name_or_path in {adapter / ADAPTER_CONFIG}."
        )


def _identity_at_hand(name: str) -> Mapping[str, Any] | None:
    """Of a model in a folder or in a hub's cache. Nothing is fetched for this check."""
    on_hub = HubName.parse(name)
    folder = commits.hub_of(on_hub).cached() if on_hub else name
    if folder and os.path.isdir(folder):
        with contextlib.suppress(ConfigError):
            return ModelFiles(str(folder)).identity
    return None


def _model_name(name: HubName) -> str:
    return re.sub(r"(-unsloth)?-bnb-\dbit$|^meta-", "", name.repository.rpartition("/")[2].lower())
