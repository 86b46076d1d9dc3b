"""Reading a YAML file and overrides into a Config, with all faults reported together."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml
from pydantic import ValidationError

from erniekit.config import foreign
from erniekit.config.arguments import Config, DataArguments, FinetuningArguments, ModelArguments
from erniekit.errors import ConfigError
from erniekit.messages import did_you_mean, excerpt

MAX_CONFIG_BYTES = 1 << 20
_SECTIONS = (DataArguments, ModelArguments, FinetuningArguments)
_KEYS = {field.name: section for section in _SECTIONS for field in dataclasses.fields(section)}
_NOTHING = ("", "~", "null", "Null", "NULL", "None")

Overrides = Mapping[str, Any] | Sequence[str | tuple[str, Any]]
Section = TypeVar("Section")


class _Entry(NamedTuple):
    value: Any
    origin: str


class _Fault(NamedTuple):
    key: str
    problem: str


def load_config(path: str | os.PathLike[str] | None, overrides: Overrides = ()) -> Config:
    """Read the YAML file at `path`. Overrides, a mapping or `key=value` strings, win over it."""
    entries: dict[str, _Entry] = {}
    faults: list[_Fault] = []
    for key, entry in _file_entries(Path(path)) if path is not None else ():
        if key in entries:
            faults.append(_Fault(key, f"It is also set at {entries[key].origin}. Keep one."))
        entries[key] = entry
    entries.update(_override_entries(overrides))

    given: dict[str, Any] = {}
    inert = []
    for key, (value, _) in entries.items():
        if key not in _KEYS and not foreign.is_foreign(key):
            meant = foreign.OTHER_NAMES.get(key, key)
            hint = did_you_mean(meant, [*_KEYS, *foreign.ALIASES]) or " Remove it."
            faults.append(_Fault(key, f"There is no such setting.{hint}"))
        elif remedy := foreign.refusal(key, value, is_ours=key in _KEYS):
            faults.append(_Fault(key, f"{excerpt(value)} is refused. {remedy}"))
        elif key not in _KEYS:
            inert.append(key)
        elif value is not None:
            given[key] = value

    config = Config(
        data=_section(DataArguments, given, faults),
        model=_section(ModelArguments, given, faults),
        finetuning=_section(FinetuningArguments, given, faults),
        inert_keys=tuple(inert),
    )
    faulty = {fault.key for fault in faults}
    faults += [conflict for conflict in _conflicts(config) if conflict.key not in faulty]
    if faults:
        raise _report(faults, {key: entry.origin for key, entry in entries.items()})
    return config


def checked(section: type[Section], **settings: Any) -> Section:
    """Build one section from Python arguments, with the checks that YAML gets."""
    faults: list[_Fault] = []
    built = _section(section, settings, faults)
    if faults:
        raise _report(faults, {})
    return built


def _section(section: type[Section], given: Mapping[str, Any], faults: list[_Fault]) -> Section:
    """Faulty values are noted and left at their defaults, so that the checks can go on."""
    own = {key: value for key, value in given.items() if _KEYS[key] is section}
    try:
        return section(**own)
    except ValidationError as error:
        for detail in error.errors():
            key = str(detail["loc"][0])
            cause = detail.get("ctx", {}).get("error")
            if key in own:
                problem = cause or f"{detail['msg']}, not {excerpt(own[key])}."
                faults.append(_Fault(key, str(problem)))
                del own[key]
        return section(**own)


def _conflicts(config: Config) -> Iterator[_Fault]:
    data, run = config.data, config.finetuning
    if not config.model.model_name_or_path:
        yield _Fault("model_name_or_path", "It is missing. Give a hub name or a folder.")
    for split in ("train", "eval"):
        paths, weights, formats = (
            getattr(data, f"{split}_dataset_{part}") for part in ("path", "prob", "type")
        )
        if paths and weights and len(weights) != len(paths):
            problem = f"It has {len(weights)} weights for {len(paths)} paths. Give one for each."
            yield _Fault(f"{split}_dataset_prob", problem)
        if paths and len(formats) not in (0, 1, len(paths)):
            problem = f"It has {len(formats)} types for {len(paths)} paths. Give one, or one each."
            yield _Fault(f"{split}_dataset_type", problem)
    if data.eval_split and data.eval_dataset_path:
        yield _Fault("eval_split", "eval_dataset_path is set too. Keep one of the two.")
    if config.model.lora_alpha <= 0 and config.model.lora_alpha != -1:
        yield _Fault("lora_alpha", "Give a number above 0, or -1 for the default.")
    for key in ("max_steps", "max_evaluate_steps", "sharding_parallel_degree"):
        if getattr(run, key) == 0:
            yield _Fault(key, "Give a number from 1, or -1 for no limit.")
    if run.label_smoothing and (run.stage != "DPO" or run.loss_type == "ipo"):
        yield _Fault("label_smoothing", "Only DPO's sigmoid and simpo losses use it. Remove it.")
    if run.lr_scheduler_type == "constant" and (run.warmup_steps or run.warmup_ratio):
        yield _Fault("lr_scheduler_type", "constant has no warm-up. Use constant_with_warmup.")
    if run.nnodes > 1 and not run.master:
        yield _Fault("master", "A job on several nodes needs node 0's address, as host:port.")
    if run.node_rank >= run.nnodes:
        yield _Fault("node_rank", f"Nodes count from 0, and nnodes is {run.nnodes}.")


def _report(faults: list[_Fault], origins: Mapping[str, str]) -> ConfigError:
    lines = [
        f"{origins[key] + ': ' if key in origins else ''}{key}: {problem}"
        for key, problem in faults
    ]
    heading = [f"{len(lines)} settings are wrong:"] if len(lines) > 1 else []
    return ConfigError("\n  ".join(heading + lines))


def _file_entries(path: Path) -> Iterator[tuple[str, _Entry]]:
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
    origin = "override"
    entries = {}
    for override in overrides.items() if isinstance(overrides, Mapping) else overrides:
        if not isinstance(override, str):
            key, value = override
            is_path = isinstance(value, os.PathLike)
            entries[_canonical(key)] = _Entry(os.fspath(value) if is_path else value, origin)
            continue
        key, equals, text = override.partition("=")
        if not equals:
            raise ConfigError(f"'{override}' is not an override. Write key=value, without spaces.")
        value = None if text in _NOTHING else text
        if text[:1] + text[-1:] in ("[]", "{}", '""', "''"):
            value = _value(_compose(text, key), key)
        entries[_canonical(key)] = _Entry(value, origin)
    return entries


def _canonical(key: str) -> str:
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
    if isinstance(node, yaml.ScalarNode):
        is_nothing = node.value == "" or (node.style is None and node.value in _NOTHING)
        return None if is_nothing else node.value
    if nested:
        raise ConfigError(f"{origin}: Settings are flat. Put each key at the start of a line.")
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, origin, True) for item in node.value]
    return {_value(key, origin, True): _value(item, origin, True) for key, item in node.value}
