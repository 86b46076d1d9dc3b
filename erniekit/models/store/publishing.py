"""What makes a saved model's files fit for others: their servers read only the standard keys."""

import re
from pathlib import Path
from typing import Any

from erniekit import hub
from erniekit.data.pictures.processor import Processor
from erniekit.data.text.dialect import Dialect
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.files import read_json, write_json

_WITH_SETTINGS = (
    *("config.json", "generation_config.json", "tokenizer_config.json"),
    *(*hub.PROCESSOR_FILES, "video_preprocessor_config.json"),
)
#: An absolute path needs two parts, since a value such as "/no_think" is none.
_PATH = re.compile(r"/[^/\s]+/|~\w*/|\.\.?[/\\]|file://|[A-Za-z]:[/\\]|\\\\\w")


def publish(
    folder: Path, tokenizer: Tokenizer, dialect: Dialect | None, processor: Processor | None
) -> None:
    """`dialect` is that of the template that was trained, or None for plain text."""
    files = {
        name: read_json(folder / name)
        for name in (*_WITH_SETTINGS, "special_tokens_map.json")
        if (folder / name).is_file()
    }
    _state_start_token(files["tokenizer_config.json"], tokenizer, dialect)
    _state_stop_token(files, tokenizer, dialect)
    if processor:
        for name in files.keys() & hub.PROCESSOR_FILES:
            own = files[name] if name == hub.PROCESSOR_FILES[0] else None
            if settings := files[name].get("image_processor", own):
                settings |= processor.size_settings()
    for name, settings in files.items():
        settings = _without_paths(settings) if name in _WITH_SETTINGS else settings
        if settings != read_json(folder / name):
            write_json(folder / name, settings)


def _state_start_token(
    settings: dict[str, Any], tokenizer: Tokenizer, dialect: Dialect | None
) -> None:
    """Without the key, llama.cpp puts BOS before every prompt of a SentencePiece model."""
    if dialect is None:
        settings["add_bos_token"] = bool(tokenizer.document_start)
    elif settings.get("add_bos_token") is not False:
        bos = tokenizer.named_tokens.get("bos_token")
        starts_with_bos = bool(bos and dialect.probes.exchange.startswith(bos))
        # SmolLM2's BOS opens every turn. Its tokenizer adds none, so other servers must not.
        settings["add_bos_token"] = starts_with_bos and bool(tokenizer.document_start)


def _state_stop_token(files: dict[str, Any], tokenizer: Tokenizer, dialect: Dialect | None) -> None:
    """llama.cpp and Ollama do not read generation_config.json, which lists the stop tokens."""
    stop_id = dialect.stop_id if dialect else tokenizer.stop_ids[0]
    config = files["config.json"]
    for part in filter(None, (config, config.get("text_config"))):
        stated = part.get("eos_token_id")
        others = [] if stated is None else stated if isinstance(stated, list) else [stated]
        if stop_id not in others:
            part["eos_token_id"] = [stop_id, *others] if others else stop_id
    if dialect is None or stop_id == tokenizer.named_id("eos_token"):
        return
    if "eos_token" in dialect.template.names_read:  # Another would change what it renders.
        return
    for name in files.keys() & {"tokenizer_config.json", "special_tokens_map.json"}:
        files[name]["eos_token"] = tokenizer.decode([stop_id])


def _without_paths(value: Any, key: str = "") -> Any:
    """Libraries record where they loaded a model from, and no loader needs that."""
    if isinstance(value, dict):
        kept = {name: item for name, item in value.items() if not _is_a_path(name, item)}
        return {name: _without_paths(item, name) for name, item in kept.items()}
    if isinstance(value, list):
        return [_without_paths(item, key) for item in value if not _is_a_path(key, item)]
    return value


def _is_a_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or key in ("content", "chat_template", "template"):
        return False
    if key.endswith(("_token", "_tokens")):
        return False
    return key.endswith(("name_or_path", "_file", "_dir")) or bool(_PATH.match(value))
