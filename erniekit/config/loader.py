"""Read a YAML file and overrides into a `Config`, reporting all errors together."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml

from erniekit.config.arguments import SETTINGS, DataArguments, FinetuningArguments, ModelArguments
from erniekit.config.config import Config, check_depends_on
from erniekit.config.dialects.erniekit import ERNIEKIT
from erniekit.config.dialects.ms_swift import MS_SWIFT, read_command_line
from erniekit.config.dialects.rules import Dialect, Entry, Precedence
from erniekit.config.dialects.translation import Translation, detect_dialect, translate
from erniekit.config.validators import InvalidSettings, SettingError
from erniekit.errors import ConfigError

MAX_CONFIG_BYTES = 1 << 20
#: Other tools have mappings within mappings. Our own settings are flat.
_MAX_DEPTH = 4
#: Keys that take no list, so that brackets in their value are text.
_TEXT_KEYS = {
    *(key for key, section in SETTINGS.items() if not isinstance(getattr(section, key), tuple)),
    "default_system",
}
_NULL_SPELLINGS = ("", "~", "null", "Null", "NULL", "None")
_FLAT = (
    "Settings are flat. Put each key at the start of a line, and quote a value that starts with a "
    "bracket. Keep a JSON schema in a file, and name that."
)

Overrides = Mapping[str, Any] | Sequence[str | tuple[str, Any]]
Built = TypeVar("Built")


def load_config(path: str | os.PathLike[str] | None, overrides: Overrides = ()) -> Config:
    """Read the YAML file at `path`. Overrides, a mapping or `key=value` strings, win over it.

    The file may be written for ERNIEKit, PaddleFormers or LLaMA-Factory too.
    """
    return build_config(read_settings(path, overrides))


def read_settings(
    path: str | os.PathLike[str] | None, overrides: Overrides, inherited: Mapping[str, Any] = {}
) -> Translation:
    """Read a file and overrides into our settings. Both win over the `inherited` ones."""
    listed, typed = list(_file_entries(path)), _override_entries(overrides)
    dialect = detect_dialect(set(typed) if path is None else {key for key, _ in listed})
    entries: dict[str, Entry] = {}
    errors = []
    for key, entry in _with_sections_flattened(listed, dialect):
        if key in entries:
            errors.append(SettingError(key, f"It is also set at {entries[key].origin}. Keep one."))
        if _is_nested(entry.value) and (key in SETTINGS or not dialect.table_key(key)):
            raise ConfigError(f"{entry.origin}: {_FLAT}")
        entries[key] = entry
    stored = {
        key: Entry(value, "the run", Precedence.INHERITED) for key, value in inherited.items()
    }
    translation = translate(dialect, entries | typed, stored)
    return translation._replace(errors=errors + translation.errors)


def read_swift_settings(command_line: str, overrides: Overrides) -> Translation:
    """Read a command line of ms-swift, or a script with one, into our settings."""
    options = read_command_line(command_line)
    entries = {key: Entry(value, "swift", Precedence.FILE) for key, value in options.items()}
    return translate(MS_SWIFT, entries | _override_entries(overrides), {})


def build_config(translation: Translation) -> Config:
    """Validate the settings, and raise with all their errors and those of the translation."""
    errors = list(translation.errors)
    given = {
        key: entry.value for key, entry in translation.settings.items() if entry.value is not None
    }
    dialect = None if translation.dialect is ERNIEKIT else translation.dialect.name
    try:
        config = Config(
            data=_build_section(DataArguments, given, errors),
            model=_build_section(ModelArguments, given, errors),
            finetuning=_build_section(FinetuningArguments, given, errors),
            inert_keys=translation.inert_keys,
            dialect=dialect,
            dialect_notes=translation.notes,
        )
    except InvalidSettings as conflicts:
        invalid = dict(errors)
        for conflict in conflicts.errors:
            if invalid.keys().isdisjoint((conflict.key, *check_depends_on(conflict.key))):
                errors.append(conflict)
    if errors:
        raise InvalidSettings(errors, translation.origins)
    return config


def given_keys(path: str | os.PathLike[str] | None, overrides: Overrides = ()) -> set[str]:
    """Return the settings that the user gave, which a `Config` cannot tell from defaults."""
    settings = read_settings(path, overrides).settings.items()
    return {
        key
        for key, entry in settings
        if entry.value is not None and entry.precedence >= Precedence.FILE
    }


def overridden_keys(overrides: Overrides, path: str | os.PathLike[str] | None = None) -> set[str]:
    """Return the settings in `overrides`, including those that are set to null.

    With the config's `path`, overrides in that file's dialect count too.
    """
    settings = read_settings(path, overrides).settings.items()
    translated = {key for key, entry in settings if entry.precedence == Precedence.OVERRIDE}
    return translated.union(_override_entries(overrides))


def _with_sections_flattened(
    entries: list[tuple[str, Entry]], dialect: Dialect
) -> Iterator[tuple[str, Entry]]:
    for key, entry in entries:
        if key not in dialect.sections:
            yield key, entry
        elif entry.value is not None:
            section = entry.value if isinstance(entry.value, dict) else {"name": entry.value}
            yield from ((f"{key}.{name}", entry._replace(value=v)) for name, v in section.items())


def _is_nested(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(isinstance(item, list | dict) for item in items)


def _build_section(
    section: type[Built], given: Mapping[str, Any], errors: list[SettingError]
) -> Built:
    """Build a section. Invalid values go to `errors` and get defaults, so checks can continue."""
    values = {key: value for key, value in given.items() if SETTINGS[key] is section}
    try:
        return section(**values)
    except InvalidSettings as error:
        errors += error.errors
        return section(**{key: values[key] for key in values.keys() - dict(error.errors).keys()})


def read_config_file(name: str | os.PathLike[str]) -> bytes:
    path = Path(name)
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {path}: {error.strerror}. `erniekit init DIR` writes starter "
            "configs for text, and a clone of the project has more."
        ) from None
    if len(content) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, so it is no config. Name a YAML file.")
    return content


def _file_entries(name: str | os.PathLike[str] | None) -> Iterator[tuple[str, Entry]]:
    """Yield the file's keys and values in order, including repeated keys. None means no file."""
    if name is None:
        return
    path = Path(name)
    root = _compose(read_config_file(path), str(path))
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} holds no settings. Write one `key: value` on each line.")
    values = _Values()
    for key, node in root.value:
        origin = f"{path}:{key.start_mark.line + 1}"
        entry = Entry(values.convert(node, origin), origin, Precedence.FILE)
        yield _canonical(str(values.convert(key, origin, _MAX_DEPTH))), entry


def _override_entries(overrides: Overrides) -> dict[str, Entry]:
    """Parse overrides. A value is text, unless it is quoted or is a list or mapping in brackets."""
    values = {}
    for override in overrides.items() if isinstance(overrides, Mapping) else overrides:
        if not isinstance(override, str):
            key, value = override
            values[_canonical(key)] = value
            continue
        key, equals, text = override.partition("=")
        if not equals:
            raise ConfigError(f"'{override}' is not an override. Write key=value, without spaces.")
        value = None if text in _NULL_SPELLINGS else text
        wrapping = text[:1] + text[-1:]
        is_collection = wrapping in ("[]", "{}") and _canonical(key) not in _TEXT_KEYS
        if is_collection or wrapping in ('""', "''"):
            value = _Values().convert(_compose(text, key), key, _MAX_DEPTH - 1)
        values[_canonical(key)] = value
    return {key: Entry(value, "override", Precedence.OVERRIDE) for key, value in values.items()}


def _canonical(key: str) -> str:
    return key.strip().lower()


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


class _Values:
    """Converts YAML nodes to text, None, and lists and dicts of those."""

    def __init__(self) -> None:
        self._nodes = 0

    def convert(self, node: yaml.Node, origin: str, depth: int = 0) -> Any:
        self._nodes += 1
        if isinstance(node, yaml.ScalarNode):
            is_null = node.value == "" or (node.style is None and node.value in _NULL_SPELLINGS)
            return None if is_null else node.value
        # Only aliases can give a file more nodes than it has bytes.
        if depth >= _MAX_DEPTH or self._nodes > MAX_CONFIG_BYTES:
            raise ConfigError(f"{origin}: {_FLAT}")
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, origin, depth + 1) for item in node.value]
        return {
            self.convert(key, origin, _MAX_DEPTH): self.convert(item, origin, depth + 1)
            for key, item in node.value
        }
