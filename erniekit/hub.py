"""From a model's name to a folder on this machine."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from erniekit.errors import ConfigError
from erniekit.files import read_json
from erniekit.hubs import commits
from erniekit.hubs.base import Hub, NotFetched
from erniekit.hubs.names import HubName
from erniekit.messages import did_you_mean

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model")
TOKENIZER_SIDE_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
MODEL_SIDE_FILES = ("config.json", "generation_config.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
#: In an adapter of a vision model, its base's config.json. Loaders would misread that name.
BASE_CONFIG = "base_config.json"
#: Fetched with a vision model, since other loaders may want them, its own code too.
SIDE_FILE_PATTERNS = ("*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.yml", "*.yaml")
SHARD_INDEX = "model.safetensors.index.json"
# `peft` warns of keys that it does not know, so ours have a file of their own.
NOTE = "erniekit.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CHECKPOINT_STATE = "state.json"


#: Takes the hub's `fetch`, and calls it for the files that are needed.
_Download = Callable[[Callable[[list[str]], Path]], Path]


def tokenizer_folder(name: str | os.PathLike[str]) -> Path:
    if os.path.isfile(name) and Path(name).name in VOCABULARY_FILES:
        return Path(name).parent

    def download(fetch: Callable[[list[str]], Path]) -> Path:
        fetch([*MODEL_SIDE_FILES, *TOKENIZER_SIDE_FILES, NAMED_TEMPLATES])
        # The vocabulary comes last, so that having it shows that the small files came too.
        return fetch([*VOCABULARY_FILES])

    return _locate(str(name), download, _has_vocabulary, " or ".join(VOCABULARY_FILES))


def config_folder(name: str) -> Path:
    def has_config(folder: Path) -> bool:
        return (folder / "config.json").is_file()

    return _locate(name, lambda fetch: fetch([*MODEL_SIDE_FILES]), has_config, "config.json")


def processor_folder(name: str) -> Path:
    """With all of a vision model's side files."""

    def has_processor(folder: Path) -> bool:
        return any((folder / file).is_file() for file in PROCESSOR_FILES)

    def download(fetch: Callable[[list[str]], Path]) -> Path:
        return fetch([*PROCESSOR_FILES, *SIDE_FILE_PATTERNS])

    path = Path(name).parent if os.path.isfile(name) else name
    return _locate(str(path), download, has_processor, PROCESSOR_FILES[0])


def model_folder(name: str) -> Path:
    def download(fetch: Callable[[list[str]], Path]) -> Path:
        shards = weight_files(fetch([*MODEL_SIDE_FILES, SHARD_INDEX]))
        # A hub that cannot list its files goes by the plain names.
        return fetch([*([s.name for s in shards] or ["model.safetensors"]), "model*.safetensors"])

    return _locate(name, download, _has_weights, "config.json with all its .safetensors weights")


def adapter_folder(name: str) -> Path:
    """Of an adapter or a checkpoint. A run's folder means its adapter."""
    folder = Path(name).expanduser()
    if (folder / CHECKPOINT_STATE).is_file():
        return folder
    if (folder / "adapter").is_dir():
        name = str(folder / "adapter")

    def download(fetch: Callable[[list[str]], Path]) -> Path:
        # A hub that cannot list its files goes by the plain names.
        of_pictures = (*PROCESSOR_FILES, BASE_CONFIG)
        fetch([ADAPTER_CONFIG, NOTE, *VOCABULARY_FILES, *TOKENIZER_SIDE_FILES, *of_pictures])
        fetch(["generation_config.json", NAMED_TEMPLATES])
        return fetch([ADAPTER_WEIGHTS])

    def has_adapter(folder: Path) -> bool:
        return (folder / ADAPTER_CONFIG).is_file() and (folder / ADAPTER_WEIGHTS).is_file()

    return _locate(name, download, has_adapter, ADAPTER_WEIGHTS, _what_adapter_to_name)


def tokenizer_of(base: str, adapter: Path | None) -> str:
    """Our adapters carry the tokenizer and template that they were trained with."""
    files = {file.name for file in adapter.iterdir()} if adapter else set()
    # Others' adapters of vision models do not say what their pictures become.
    is_whole = BASE_CONFIG in files or files.isdisjoint(PROCESSOR_FILES)
    has_one = "tokenizer_config.json" in files and not files.isdisjoint(VOCABULARY_FILES)
    return str(adapter) if has_one and is_whole else base


def weight_files(folder: Path) -> list[Path]:
    if (folder / SHARD_INDEX).is_file():
        shards = set(read_json(folder / SHARD_INDEX)["weight_map"].values())
        return [folder / shard for shard in sorted(shards)]
    return sorted(folder.glob("model*.safetensors"))


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def _has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(path.is_file() for path in (*files, folder / "config.json"))


def _locate(
    name: str,
    download: _Download,
    is_complete: Callable[[Path], bool],
    needed: str,
    advice: Callable[[Path], str] | None = None,
) -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if (on_hub := HubName.parse(name)) is None:
            hint = _near_folder(name) or " Give a folder or a hub name."
            raise ConfigError(f"There is no model folder '{name}'.{hint}")
        hub = commits.hub_of(on_hub._replace(revision=commits.commit_of(name) or on_hub.revision))
        cached = hub.cached()
        folder = cached if cached and is_complete(cached) else _fetched(on_hub, hub, download)
        commits.remember(
            on_hub, has_weights=_has_weights(folder) or (folder / ADAPTER_WEIGHTS).is_file()
        )
    if not is_complete(folder):
        raise ConfigError(f"'{name}' holds no {needed}. {(advice or _what_to_name)(folder)}")
    return folder


def _what_to_name(folder: Path) -> str:
    if (folder / CHECKPOINT_STATE).is_file():
        return f"Make the checkpoint a model with `erniekit export {folder}`, and name that."
    if (folder / "adapter").is_dir() or (folder / ADAPTER_CONFIG).is_file():
        return (
            "To go on from this adapter, name it in adapter_name_or_path, and its base here. "
            f"Or merge it with `erniekit export {folder}`, and name what that writes."
        )
    if (folder / "model").is_dir():
        return f"Name {folder / 'model'}."
    return "Name a model in Hugging Face layout."


def _what_adapter_to_name(folder: Path) -> str:
    if (folder / ADAPTER_CONFIG).is_file():
        return "Pickled weights are never loaded. Have peft save the adapter again, as safetensors."
    if (folder / "model").is_dir() or (folder / "config.json").is_file():
        return "That is a whole model: name it in model_name_or_path."
    return "Name a finished run of LoRA, one of its checkpoints, or an adapter of peft."


def _near_folder(name: str) -> str:
    neighbours = (str(path) for path in Path(name).expanduser().parent.glob("*") if path.is_dir())
    return did_you_mean(name, neighbours, cutoff=0.8)


def _fetched(asked: HubName, hub: Hub, download: _Download) -> Path:
    name = str(asked)
    # Without a network, a library may retry for half a minute.
    logging.getLogger("erniekit").warning("Asking %s for %s.", hub.title, name)
    try:
        return download(hub.fetch)
    except NotFetched as failure:
        if failure.status in (400, 401, 403, 404):
            problem = (
                f"is not a folder here, and {hub.title} does not serve it. Check the spelling"
                + " and the revision" * bool(asked.revision)
                + f"; for a private or gated model, set {hub.token_variable}."
            )
        elif failure.status:
            problem = (
                f"could not be fetched, because {hub.title} is busy or failing (HTTP "
                f"{failure.status}). Try again later. The files that have arrived are kept."
            )
        else:
            problem = (
                "is not a folder here or in the download cache, and it could not be fetched from "
                f"{hub.title} ({failure}). {hub.other_ways}, or copy the model to a folder and "
                "name that."
            )
        raise ConfigError(f"'{name}' {problem}{_near_folder(name)}") from None
