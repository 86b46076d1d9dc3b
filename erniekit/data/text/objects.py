"""A tokenizer that is given as an object: its files are written out, and read as any others."""

import logging
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import tokenizers

from erniekit import hub
from erniekit.errors import ConfigError
from erniekit.files import write_json

_USUAL_ENDS = ("<|im_end|>", "<|eot_id|>", "</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>")


def folder_of(tokenizer: Any, owner: object) -> Path:
    """A temporary folder with its files, which lasts as long as `owner`."""
    folder, maker = Path(tempfile.mkdtemp(prefix="erniekit-")), os.getpid()
    # A forked worker must not remove what its parent still reads.
    weakref.finalize(owner, lambda: shutil.rmtree(folder, True) if os.getpid() == maker else None)
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(str(folder))
    elif isinstance(tokenizer, tokenizers.Tokenizer):
        tokenizer.save(str(folder / "tokenizer.json"))
        write_json(folder / "tokenizer_config.json", _named_tokens(tokenizer))
    else:
        raise ConfigError(
            f"A {type(tokenizer).__name__} is no tokenizer. Give a hub name, a folder, or a "
            "tokenizer of transformers, PaddleNLP or tokenizers."
        )
    for pieces in folder.glob("*.model"):  # SentencePiece's file goes by many names.
        pieces.rename(folder / "tokenizer.model")
    if not any((folder / name).is_file() for name in hub.VOCABULARY_FILES):
        raise ConfigError(
            f"A {type(tokenizer).__name__} saves no {' or '.join(hub.VOCABULARY_FILES)}. "
            "Give its fast form, or the model's name or folder."
        )
    return folder


def _named_tokens(tokenizer: tokenizers.Tokenizer) -> dict[str, str]:
    """A bare `tokenizers.Tokenizer` does not know which of its tokens ends a text."""
    specials = {t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special}
    if (end := next((text for text in _USUAL_ENDS if text in specials), None)) is None:
        raise ConfigError(
            "A tokenizers.Tokenizer names no end token, and this one has none of the usual. "
            "Give the model's name or folder, or a tokenizer of transformers."
        )
    logging.getLogger("erniekit.readers").warning(
        "A tokenizers.Tokenizer names no end token, so %s is taken for it.", end
    )
    probe = tokenizer.encode("a")
    return {"eos_token": end} | (
        {"bos_token": probe.tokens[0]} if probe.special_tokens_mask[:1] == [1] else {}
    )
