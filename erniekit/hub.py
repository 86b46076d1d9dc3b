"""From a model's name to a folder on this machine."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from erniekit.errors import ConfigError
from erniekit.files import read_json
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
SHARD_INDEX = "model.safetensors.index.json"


def tokenizer_folder(name: str | os.PathLike[str]) -> Path:
    if os.path.isfile(name) and Path(name).name in VOCABULARY_FILES:
        return Path(name).parent
    # The vocabulary comes last, so that having it shows that the small files came too.
    downloads = [
        [*TOKENIZER_SIDE_FILES, NAMED_TEMPLATES, *MODEL_SIDE_FILES],
        list(VOCABULARY_FILES),
    ]
    return _locate(str(name), downloads, _has_vocabulary, " or ".join(VOCABULARY_FILES))


def config_folder(name: str) -> Path:
    def has_config(folder: Path) -> bool:
        return (folder / "config.json").is_file()

    return _locate(name, [list(MODEL_SIDE_FILES)], has_config, "config.json")


def model_folder(name: str) -> Path:
    downloads = [[*MODEL_SIDE_FILES, SHARD_INDEX], ["model*.safetensors"]]
    return _locate(name, downloads, _has_weights, "config.json with all its .safetensors weights")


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
    name: str, downloads: list[list[str]], is_complete: Callable[[Path], bool], needed: str
) -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            hint = _near_folder(name) or " Give a folder or a hub name."
            raise ConfigError(f"There is no model folder '{name}'.{hint}")
        folder = _cached(name, is_complete) or _download(name, downloads)
    if not is_complete(folder):
        raise ConfigError(f"'{name}' holds no {needed}. {_what_to_name(folder)}")
    return folder


def _what_to_name(folder: Path) -> str:
    if (folder / "state.json").is_file():
        return "A checkpoint serves only to resume. Finish the run, and name its result."
    if (folder / "adapter").is_dir() or (folder / "adapter_config.json").is_file():
        return f"Merge the adapter with `erniekit export {folder}`, and name what that writes."
    if (folder / "model").is_dir():
        return f"Name {folder / 'model'}."
    return "Name a model in Hugging Face layout."


def _near_folder(name: str) -> str:
    neighbours = (str(path) for path in Path(name).expanduser().parent.glob("*") if path.is_dir())
    return did_you_mean(name, neighbours, cutoff=0.8)


def _cached(name: str, is_complete: Callable[[Path], bool]) -> Path | None:
    """A cached copy needs no network, and a run does not change when the hub's copy does."""
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, local_files_only=True))
    except (OSError, ValueError):
        return None
    return folder if is_complete(folder) else None


def _download(name: str, downloads: list[list[str]]) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download
    from tqdm import tqdm

    class Unseen(tqdm):
        """Hides the bar that counts files; large files show their own."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    # Without a network, the library retries for half a minute.
    logging.getLogger("erniekit").warning("Asking the Hugging Face hub for %s.", name)
    try:
        # Unlike a snapshot, a single file says why it cannot be had.
        hf_hub_download(name, "config.json", force_download=True)
        for patterns in downloads:
            folder = snapshot_download(name, allow_patterns=patterns, tqdm_class=Unseen)
    except (OSError, ValueError) as error:
        answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(answer, errors.HfHubHTTPError | errors.HFValidationError):
            raise ConfigError(
                f"'{name}' is not a folder here, and the Hugging Face hub does not serve it. "
                "Check the spelling; for a private or gated model, set HF_TOKEN."
                + _near_folder(name)
            ) from None
        raise ConfigError(
            f"'{name}' is not a folder here or in the download cache, and it could not be fetched "
            f"from the Hugging Face hub ({type(answer or error).__name__}). Check the network and "
            "HF_HUB_OFFLINE, or copy the model to a folder and name that." + _near_folder(name)
        ) from None
    return Path(folder)
