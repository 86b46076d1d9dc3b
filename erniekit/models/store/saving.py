"""Writing a model that `transformers` loads, with its tokenizer, template and stop tokens."""

import math
import shutil
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory

from erniekit import hub
from erniekit.data.text.dialect import Dialect
from erniekit.data.text.template import ChatTemplate
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.data.text.vocabulary import Place
from erniekit.files import read_json, write_json
from erniekit.models.model import Model
from erniekit.models.store.arrays import Arrays, stream_arrays
from erniekit.models.store.loading import linear_weights

SHARD_BYTES = 4_000_000_000
#: To `transformers`. Any other gives way to a class that only follows the vocabulary's file.
_KNOWN_TOKENIZERS = (
    *("PreTrainedTokenizer", "TokenizersBackend", "LlamaTokenizer", "CodeLlamaTokenizer"),
    *("GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer"),
)


def save_model(
    folder: Path, model: Model, weights: Arrays, settings: dict[str, Any], dtype: str
) -> None:
    """Write the weights, and `settings` as config.json. Call `save_tokenizer` too.

    `model` gives only the paths and shapes of `weights`.
    """
    linear = linear_weights(model)
    shapes = {path: p.shape[:: -1 if path in linear else 1] for path, p in model.named_parameters()}
    shards = split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda shape: math.prod(shape) * np.dtype(dtype).itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    files = {
        folder / file: {path: shapes[path] for path in paths}
        for file, paths in shards.filename_to_tensors.items()
    }
    stream_arrays(files, dtype, ((p, array.T if p in linear else array) for p, array in weights))
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        write_json(folder / hub.SHARD_INDEX, index)
    settings = settings | {"torch_dtype": dtype}
    settings.pop("dtype", None)  # FastDeploy refuses the two together, and misreads this one alone.
    settings.pop("auto_map", None)  # It names code that is not copied.
    write_json(folder / "config.json", settings)


def save_tokenizer(folder: Path, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
    """Write the tokenizer, with the template that was trained and the token that ends its turns."""
    for name in (*hub.VOCABULARY_FILES, *hub.TOKENIZER_SIDE_FILES, "generation_config.json"):
        if (tokenizer.folder / name).is_file() and "chat_template" not in name:
            shutil.copyfile(tokenizer.folder / name, folder / name)

    def existing(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).is_file() else {}

    settings = existing("tokenizer_config.json")
    known = str(settings.get("tokenizer_class")).removesuffix("Fast") in _KNOWN_TOKENIZERS
    if settings.pop("auto_map", None) or not known:
        has_json = (folder / "tokenizer.json").is_file()
        settings["tokenizer_class"] = "PreTrainedTokenizerFast" if has_json else "LlamaTokenizer"
        # LlamaTokenizer and llama.cpp put a space before a text unless this says otherwise.
        first, later = (
            tokenizer.vocabulary.plain_encoder((), place)("a")
            for place in (Place.START, Place.MID_TEXT)
        )
        if first == later:
            settings["add_prefix_space"] = False
    stop_ids = tokenizer.stop_ids
    if template:
        stop_ids = list(dict.fromkeys([*stop_ids, Dialect(tokenizer, template).stop_id]))
    sources = template.sources if template else tokenizer.chat_templates()
    settings.pop("chat_template", None)
    if [*sources] == ["default"]:
        (folder / "chat_template.jinja").write_text(sources["default"], "utf-8")
    elif sources:
        settings["chat_template"] = [{"name": n, "template": text} for n, text in sources.items()]
    write_json(folder / "tokenizer_config.json", settings)
    generation = existing("generation_config.json") | {"eos_token_id": stop_ids}
    generation.pop("_from_model_config", None)  # With it, `transformers` may prefer config.json.
    write_json(folder / "generation_config.json", generation)
