"""The note in a run's result that says which model it was tuned from. Needs no Paddle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from erniekit.errors import ConfigError
from erniekit.files import read_json, write_json
from erniekit.messages import some_of

RESULT_VERSION = 1
# `peft` warns of keys that it does not know, so ours have a file of their own.
_FILE = "erniekit.json"


def write_note(folder: Path, base: Mapping[str, Any]) -> None:
    write_json(folder / _FILE, {"format_version": RESULT_VERSION, "base": base})


def recorded_base(folder: Path) -> dict[str, Any] | None:
    """The identity of the base, which others' folders and our earliest do not record."""
    note = read_json(folder / _FILE) if (folder / _FILE).is_file() else {}
    if note.get("format_version", 1) > RESULT_VERSION:
        raise ConfigError(f"{folder} was written by a later release. Upgrade erniekit to read it.")
    return note.get("base")


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Between two identities. What only one of them knows is from another release."""
    return [key for key in then if key in now and then[key] != now[key]]


def changed_base(folder: Path, base: str, changed: list[str]) -> ConfigError:
    return ConfigError(
        f"{folder} was tuned from another model than {base} is now: its base has changed "
        f"({some_of(changed)}). Name the original with model_name_or_path=..., or train again. "
        f"To use this one all the same, delete {folder / _FILE}."
    )
