"""The arguments that verbs share, and the config that they make."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from erniekit.config import Config, load_config
from erniekit.config.loading import given_keys
from erniekit.errors import ConfigError
from erniekit.hubs.names import qualified
from erniekit.models.store import provenance
from erniekit.models.store.locating import Located, locate
from erniekit.runs.folder import RunFolder


def add_config(parser: argparse.ArgumentParser, instead: str = "") -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="CONFIG key=value",
        help=f"a YAML file{instead}, and settings that win over it",
    )
    parser.add_argument("-c", "--config", help="the YAML file")
    parser.add_argument("--device", help="auto, cpu, gpu, xpu, gpu:N, xpu:N or a plug-in type")


def add_data(parser: argparse.ArgumentParser) -> None:
    add_config(parser, " or data files")
    parser.add_argument("--tokenizer", help="a hub name or folder; needed without a config")


def add_model(parser: argparse.ArgumentParser) -> None:
    add_config(parser, ", a run's folder, an adapter or a model")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object and nothing else"
    )


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def config_of(options: argparse.Namespace) -> Config:
    file, others, overrides = sorted_words(options)
    if others:
        run = RunFolder(others[0])
        remedy = (
            f"That run's config is {run.settings_file}."
            if run.holds_a_run
            else "Name data as train_dataset_path=FILE."
        )
        raise ConfigError(f"'{others[0]}' is neither a YAML file nor key=value. {remedy}")
    if not file and not overrides:
        raise ConfigError("Name a YAML config. `erniekit init DIR` writes one to start from.")
    return load_config(file, overrides)


def data_config_of(options: argparse.Namespace) -> Config:
    """Data files may stand in for the config's training data, or for the whole config."""
    file, data_files, overrides = sorted_words(options)
    if options.tokenizer:
        overrides.append(f"model_name_or_path={options.tokenizer}")
    if not file and not any(word.startswith("model_name_or_path=") for word in overrides):
        raise ConfigError("Name a YAML config, or a data file and --tokenizer MODEL.")
    settings = [("train_dataset_path", data_files), ("train_dataset_prob", None)]
    return load_config(file, [*settings, *overrides] if data_files else overrides)


def model_of(options: argparse.Namespace) -> tuple[Located, Config]:
    """The model that the words name. For a config, its result if there is one."""
    file, names, overrides = sorted_words(options)
    if len(names) + bool(file) > 1:
        raise ConfigError(
            f"'{names[-1]}' is one name too many. Name one config, run folder, adapter or model; "
            "a message for chat goes after --prompt."
        )
    if not names:
        config = config_of(options)
        folder = RunFolder(config.finetuning.output_dir)
        return folder.result_or_base(config.model.base), config
    folder = RunFolder(names[0])
    if folder.result is None and folder.holds_a_run:
        raise ConfigError(
            f"The run in {folder.path} is not finished. Resume it with `erniekit train`."
        )
    name = str(folder.whole_result() or names[0])
    config = load_config(None, [("model_name_or_path", name), *overrides])
    given = config.model
    base, adapter = locate(name, None if given.model_name_or_path == name else given.base)
    return Located(qualified(base, given.download_hub, given.revision), adapter), config


def prompting_of(model: Located, config: Config) -> dict[str, Any]:
    """The system prompt and its like: what the model remembers, unless the config has its own."""
    return provenance.prompting(model.adapter or Path(model.base).expanduser(), config.flat())


def is_given(options: argparse.Namespace, key: str) -> bool:
    file, _, overrides = sorted_words(options)
    return key in given_keys(file, overrides)


def sorted_words(options: argparse.Namespace) -> tuple[str | None, list[str], list[str]]:
    """The config file, other names, and overrides."""
    file, others, overrides = options.config, [], []
    for word in options.words:
        if re.match(r"[\w.-]+=", word) and not os.path.exists(word):
            overrides.append(word)
        elif overrides and overrides[-1].endswith(","):  # A list that was typed with spaces.
            overrides[-1] += word
        elif file is None and word.lower().endswith((".yaml", ".yml")):
            file = word
        else:
            others.append(word)
    if options.device is not None:
        overrides.append(f"device={options.device}")
    return file, others, overrides
