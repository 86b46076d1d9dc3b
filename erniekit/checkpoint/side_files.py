"""Tell which files in a folder belong to a model. Only these are ever copied or deleted.

A side file is one beside the weights: the tokenizer's, the chat template, or a processor's config.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from erniekit import hub
from erniekit.errors import ConfigError
from erniekit.utils.files import read_json

_TOKEN_ID_MAP = rb'\A\W*"[^\n]+?":\s*\d+\s*[,}]'
_IMAGE_PROCESSOR_KEY = rb'"(image_mean|image_processor\w*|processor_class|patch_size)"'
#: A side file -> a pattern that the content of any file of that kind matches.
SIDE_FILES = {
    "tokenizer.json": rb'"added_tokens"',
    "tokenizer.model": rb"<unk>",
    "tokenizer_config.json": rb'"(eos_token|tokenizer_class|chat_template)"',
    "special_tokens_map.json": rb'"(eos|bos|pad|unk|additional_special)_tokens?"',
    "added_tokens.json": _TOKEN_ID_MAP,
    "vocab.json": _TOKEN_ID_MAP,
    "merges.txt": rb"\A#version",
    "chat_template.jinja": rb"\{%[^%]*messages",
    "chat_template.json": rb'"chat_template"',
    "generation_config.json": rb'"eos_token_id"',
    "preprocessor_config.json": _IMAGE_PROCESSOR_KEY,
    "processor_config.json": _IMAGE_PROCESSOR_KEY,
    "video_preprocessor_config.json": _IMAGE_PROCESSOR_KEY,
    "inference.yml": rb"model_name",  # PaddleX looks the model up by it.
}
_WITH_AUTO_MAP = ("config.json", "tokenizer_config.json", *hub.PROCESSOR_FILES)
_RELATIVE_IMPORT = re.compile(r"^\s*from \.(\w*) import ([\w, ]*)", re.MULTILINE)
_OTHER_EXPECTED_FILES = re.compile(
    r"(model(-\d+-of-\d+)?|adapter_model|weights|reference|moment\d|beta\d_pow_acc|master\w*)"
    r"\.safetensors|\.DS_Store|\._.*|Thumbs\.db"
)
_METADATA_FILES = (
    *("config.json", hub.BASE_CONFIG, hub.ADAPTER_CONFIG),
    *(hub.SHARD_INDEX, hub.METADATA_FILE, hub.CHECKPOINT_STATE),
)


def copy_side_files(source: Path, target: Path, names: Iterable[str]) -> None:
    """Copy those of these files that `source` has."""
    for name in names:
        if is_genuine_file(source / name):
            shutil.copyfile(source / name, target / name)


def code_files(folder: Path) -> list[str]:
    """Return the file names of the remote code that `auto_map` names, and of what that imports."""
    modules = [
        reference.rpartition("--")[2].partition(".")[0]
        for name in _WITH_AUTO_MAP
        for reference in _strings_in(_auto_map(folder / name))
    ]
    found = []
    for module in modules:  # The list grows as imports are found.
        file = folder / f"{module}.py"
        if module.isidentifier() and file.name not in found and is_genuine_file(file):
            found.append(file.name)
            for parent, names in _RELATIVE_IMPORT.findall(file.read_text("utf-8", "replace")):
                modules += [parent] if parent else names.replace(",", " ").split()
    return found


def foreign_files(folder: Path) -> list[Path]:
    """Return what a result or checkpoint folder holds besides the files that a run writes there."""
    if not folder.is_dir() or folder.is_symlink():
        return [folder] if folder.is_symlink() or folder.exists() else []
    expected = {*SIDE_FILES, *_METADATA_FILES, *code_files(folder)}
    is_adapter = (folder / hub.ADAPTER_CONFIG).is_file()

    def is_expected(name: str) -> bool:
        if name.startswith("model") and is_adapter:  # A user has merged it there.
            return False
        return name in expected or bool(_OTHER_EXPECTED_FILES.fullmatch(name))

    return sorted(path for path in folder.iterdir() if path.is_dir() or not is_expected(path.name))


def is_genuine_file(file: Path) -> bool:
    """Whether `file` exists and is what its name says, so that it is safe to read and copy.

    A symlink in a folder from someone else may lead to any of the user's files.
    """
    if not file.is_file():
        return False
    real = file.resolve()
    # The hub's cache is made of links to files that are named by their hashes.
    is_cached = real.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{40,64}", real.name)
    is_in_model_folder = real.name == file.name and _has_model_config(real.parent)
    if not file.is_symlink() or is_cached or is_in_model_folder:
        return True
    return file.name in SIDE_FILES and bool(re.search(SIDE_FILES[file.name], real.read_bytes()))


def is_model_file(file: Path) -> bool:
    """Whether a model, a tokenizer or an adapter is loaded from this file."""
    if file.name in (hub.ADAPTER_CONFIG, hub.METADATA_FILE) or file.suffix == ".safetensors":
        return True
    has_known_name = file.name in (*SIDE_FILES, *_METADATA_FILES)
    has_tokenizer = any(map(os.path.isfile, file.parent.glob("tokenizer*")))
    return has_known_name and (has_tokenizer or _has_model_config(file.parent))


def _has_model_config(folder: Path) -> bool:
    with suppress(ConfigError, OSError, TypeError):
        return "model_type" in read_json(folder / "config.json")
    return False


def _auto_map(file: Path) -> Any:
    with suppress(ConfigError, OSError, AttributeError):
        return read_json(file).get("auto_map")
    return None


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)
