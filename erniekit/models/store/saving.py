"""Writing a model that `transformers` loads, with its tokenizer, template and stop tokens."""

import shutil
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
from numpy.typing import NDArray

from erniekit import hub
from erniekit.data.text.dialect import Dialect
from erniekit.data.text.template import ChatTemplate
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.files import read_json, write_json
from erniekit.models.decoder import Decoder
from erniekit.models.store.loading import is_projection
from erniekit.models.store.tensors import to_array, write_arrays

SHARD_BYTES = 4_000_000_000


def save_model(folder: Path, decoder: Decoder, dtype: str | None = None) -> None:
    """Write the weights and config.json. Call `save_tokenizer` too."""
    dtype = dtype or str(decoder.head_weight.dtype).removeprefix("paddle.")
    shards: list[list[str]] = [[]]
    parameters = dict(decoder.named_parameters())
    size = total = 0
    for name, parameter in parameters.items():
        own = int(parameter.size) * (4 if dtype == "float32" else 2)
        if size and size + own > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size, total = size + own, total + own

    def stored(name: str) -> NDArray[Any]:
        array = to_array(parameters[name])
        return (array.T if is_projection(name) else array).astype(dtype, order="C", copy=False)

    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        write_arrays(folder / f"model{part}.safetensors", {name: stored(name) for name in names})
        files |= dict.fromkeys(names, f"model{part}.safetensors")
    if len(shards) > 1:
        write_json(
            folder / hub.SHARD_INDEX, {"metadata": {"total_size": total}, "weight_map": files}
        )
    settings = decoder.config.settings | {"dtype": dtype, "torch_dtype": dtype}
    settings.pop("auto_map", None)  # It names code that is not copied.
    write_json(folder / "config.json", settings)


def save_tokenizer(folder: Path, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
    """Write the tokenizer, with the template that was trained and the token that ends its turns."""
    for name in (*hub.VOCABULARY_FILES, *hub.TOKENIZER_SIDE_FILES, "generation_config.json"):
        if (tokenizer.folder / name).is_file() and not (template and "chat_template" in name):
            shutil.copyfile(tokenizer.folder / name, folder / name)

    def existing(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).is_file() else {}

    settings = existing("tokenizer_config.json")
    if settings.pop("auto_map", None) or "tokenizer_class" not in settings:
        has_json = (folder / "tokenizer.json").is_file()
        settings["tokenizer_class"] = "PreTrainedTokenizerFast" if has_json else "LlamaTokenizer"
    stop_ids = tokenizer.stop_ids
    if template:
        stop_ids = list(dict.fromkeys([*stop_ids, Dialect(tokenizer, template).stop_id]))
        settings.pop("chat_template", None)
        if len(template.sources) == 1:
            (folder / "chat_template.jinja").write_text(template.sources["default"], "utf-8")
        else:
            named = template.sources.items()
            settings["chat_template"] = [{"name": n, "template": text} for n, text in named]
    write_json(folder / "tokenizer_config.json", settings)
    generation = existing("generation_config.json") | {"eos_token_id": stop_ids}
    generation.pop("_from_model_config", None)  # With it, `transformers` may prefer config.json.
    write_json(folder / "generation_config.json", generation)
