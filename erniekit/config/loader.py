"""Read a YAML file and overrides into a `Config`, reporting all errors together."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml

from erniekit.config import foreign
from erniekit.config.arguments import SECTIONS, DataArguments, FinetuningArguments, ModelArguments
from erniekit.config.config import Config, check_depends_on
from erniekit.config.validators import InvalidSettings, SettingError, unknown
from erniekit.errors import ConfigError
from erniekit.utils.text import excerpt

MAX_CONFIG_BYTES = 1 << 20
_KEYS = {field.name: section for section in SECTIONS for field in dataclasses.fields(section)}
#: Settings that take no list, so that brackets in their value are text.
_TEXT_KEYS = {key for key, section in _KEYS.items() if not isinstance(getattr(section, key), tuple)}
_NULL_SPELLINGS = ("", "~", "null", "Null", "NULL", "None")
_OVERRIDE = "override"

Overrides = Mapping[str, Any] | Sequence[str | tuple[str, Any]]
Built = TypeVar("Built")


class _Entry(NamedTuple):
    """A raw value, and where it was set: `file:line` or "override"."""

    value: Any
    origin: str


def load_config(path: str | os.PathLike[str] | None, overrides: Overrides = ()) -> Config:
    """Read the YAML file at `path`. Overrides, a mapping or `key=value` strings, win over it."""
    entries: dict[str, _Entry] = {}
    errors: list[SettingError] = []
    for key, entry in _file_entries(path):
        if key in entries:
            errors.append(SettingError(key, f"It is also set at {entries[key].origin}. Keep one."))
        entries[key] = entry
    entries.update(_override_entries(overrides))

    inert = _apply_precision_switches(entries, errors)
    given: dict[str, Any] = {}
    for key, (value, _) in entries.items():
        if key not in _KEYS and not foreign.is_foreign(key, value):
            if hint := foreign.KEY_HINTS.get(key):
                errors.append(SettingError(key, f"There is no such setting. {hint}"))
            else:
                errors.append(unknown(key, [*_KEYS, *foreign.ALIASES]))
        elif reason := foreign.refusal(key, value, is_ours=key in _KEYS):
            errors.append(SettingError(key, f"{excerpt(value)} is refused. {reason}"))
        elif key not in _KEYS:
            inert.append(key)
        elif value is not None:
            given[key] = value

    try:
        config = Config(
            data=_build_section(DataArguments, given, errors),
            model=_build_section(ModelArguments, given, errors),
            finetuning=_build_section(FinetuningArguments, given, errors),
            inert_keys=tuple(inert),
        )
    except InvalidSettings as conflicts:
        invalid = dict(errors)
        for conflict in conflicts.errors:
            if invalid.keys().isdisjoint((conflict.key, *check_depends_on(conflict.key))):
                errors.append(conflict)
    if errors:
        raise InvalidSettings(errors, {key: entry.origin for key, entry in entries.items()})
    return config


def given_keys(path: str | os.PathLike[str] | None, overrides: Overrides = ()) -> set[str]:
    """Return the keys that the user gave a value, which a `Config` cannot tell from defaults."""
    entries = dict(_file_entries(path))
    entries |= _override_entries(overrides)
    _apply_precision_switches(entries, [])
    return {key for key, entry in entries.items() if entry.value is not None}


def overridden_keys(overrides: Overrides) -> set[str]:
    """Return the keys in `overrides`, including those that are set to null."""
    return set(_override_entries(overrides))


def _apply_precision_switches(entries: dict[str, _Entry], errors: list[SettingError]) -> list[str]:
    """Replace `bf16: true` or `fp16: true` with `compute_type`, unless that has a value too.

    An override still wins over the file. Returns the switches that have no effect.
    """
    switches = {key: entries[key] for key in foreign.PRECISION_SWITCHES if key in entries}
    on = []
    for key, (value, _) in switches.items():
        del entries[key]
        if str(value).lower() in ("true", "1"):
            on.append(key)
        elif str(value).lower() not in ("false", "0", "none"):
            errors.append(SettingError(key, f"It is {excerpt(value)}. Write true or false."))
    if len(on) > 1:
        errors.append(SettingError(on[1], f"{on[0]} is true too. Keep one of the two."))
    named = entries.get("compute_type", _Entry(None, ""))
    if on and (named.value is None or switches[on[0]].origin == _OVERRIDE != named.origin):
        entries["compute_type"] = _Entry(on[0], switches.pop(on[0]).origin)
    return list(switches)


def _build_section(
    section: type[Built], given: Mapping[str, Any], errors: list[SettingError]
) -> Built:
    """Build a section. Invalid values go to `errors` and get defaults, so checks can continue."""
    values = {key: value for key, value in given.items() if _KEYS[key] is section}
    try:
        return section(**values)
    except InvalidSettings as error:
        errors += error.errors
        return section(**{key: values[key] for key in values.keys() - dict(error.errors).keys()})


def _file_entries(name: str | os.PathLike[str] | None) -> Iterator[tuple[str, _Entry]]:
    """Yield the file's keys and values in order, including repeated keys. None means no file."""
    if name is None:
        return
    path = Path(name)
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {path}: {error.strerror}. `erniekit init DIR` writes one."
        ) from None
    if len(content) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, so it is no config. Name a YAML file.")
    root = _compose(content, str(path))
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} holds no settings. Write one `key: value` on each line.")
    for key, node in root.value:
        origin = f"{path}:{key.start_mark.line + 1}"
        yield _canonical(str(_value(key, origin))), _Entry(_value(node, origin), origin)


def _override_entries(overrides: Overrides) -> dict[str, _Entry]:
    """Parse overrides. A value is text, unless it is quoted or is a list or mapping in brackets."""
    origin = _OVERRIDE
    entries = {}
    for override in overrides.items() if isinstance(overrides, Mapping) else overrides:
        if not isinstance(override, str):
            key, value = override
            entries[_canonical(key)] = _Entry(value, origin)
            continue
        key, equals, text = override.partition("=")
        if not equals:
            raise ConfigError(f"'{override}' is not an override. Write key=value, without spaces.")
        value = None if text in _NULL_SPELLINGS else text
        wrapping = text[:1] + text[-1:]
        is_collection = wrapping in ("[]", "{}") and _canonical(key) not in _TEXT_KEYS
        if is_collection or wrapping in ('""', "''"):
            value = _value(_compose(text, key), key)
        entries[_canonical(key)] = _Entry(value, origin)
    return entries


def _canonical(key: str) -> str:
    """Normalise a key's spelling, and resolve its alias."""
    key = key.strip().lower()
    return foreign.ALIASES.get(key, key)


def _compose(content: bytes | str, name: str) -> Any:
    """Parse without YAML's guesses at types, by which 1e-5 is text and `no` is false."""
    try:
        return yaml.compose(content, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(
            f"{name}:{line}: This is not valid YAML: {error.problem}. Write `key: value`, indent "
            "with spaces, and quote a value that holds a colon or starts with a symbol."
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{name} is not flat YAML in UTF-8. Save it as such.") from None


def _value(node: yaml.Node, origin: str, nested: bool = False) -> Any:
    """Convert a YAML node to text, None, or a flat list or dict of those."""
    if isinstance(node, yaml.ScalarNode):
        is_null = node.value == "" or (node.style is None and node.value in _NULL_SPELLINGS)
        return None if is_null else node.value
    if nested:
        raise ConfigError(
            f"{origin}: Settings are flat. Put each key at the start of a line, and quote a value "
            "that starts with a bracket. Keep a JSON schema in a file, and name that."
        )
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, origin, True) for item in node.value]
    return {_value(key, origin, True): _value(item, origin, True) for key, item in node.value}
