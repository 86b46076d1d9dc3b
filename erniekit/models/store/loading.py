"""Loading a decoder from a model's folder, one tensor at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import paddle
import xxhash

from erniekit import hub
from erniekit.errors import ConfigError
from erniekit.messages import some_of
from erniekit.models.decoder import Decoder
from erniekit.models.shape import Architecture
from erniekit.models.store.tensors import assign, read_array, stored_shapes

_HEAD = "lm_head.weight"


class _Stored(NamedTuple):
    """Where a parameter's values are, and how to get them into our orientation."""

    file: Path
    name: str
    shape: list[int]
    transposed: bool = False
    columns: slice = slice(None)


def load_decoder(folder: Path, dtype: str = "float32") -> Decoder:
    """Load a folder in Hugging Face layout, or in ERNIE's Paddle layout, on the current device."""
    shape = Architecture.read(folder)
    default_dtype = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        decoder = Decoder(shape)
    finally:
        paddle.set_default_dtype(default_dtype)
    parameters = dict(decoder.named_parameters())
    stored = dict(_stored_parameters(folder, shape))
    if shape.tied:
        stored.pop(_HEAD, None)

    problems = {
        "lacks": [name for name in parameters if name not in stored],
        "has the unexpected": [entry.name for n, entry in stored.items() if n not in parameters],
        "has the wrong shape for": [
            name
            for name in stored
            if name in parameters and stored[name].shape != parameters[name].shape
        ],
    }
    if found := [f"{problem} {some_of(names)}" for problem, names in problems.items() if names]:
        raise ConfigError(
            f"The weights in {folder} do not fit its config.json: it {'; it '.join(found)}. "
            "Fetch the model again, or use one of a supported architecture."
        )
    for name, entry in stored.items():
        array = read_array(entry.file, entry.name)[..., entry.columns]
        assign(parameters[name], array.T if entry.transposed else array)
    decoder.eval()
    return decoder


def model_digest(folder: Path) -> str:
    """Tells models apart by a few of their stored tensors, without reading gigabytes."""
    stored = dict(_stored_parameters(folder, Architecture.read(folder)))
    digest = xxhash.xxh3_128()
    for name in ("model.layers.0.self_attn.o_proj.weight", "model.norm.weight"):
        digest.update(read_array(stored[name].file, stored[name].name).tobytes())
    return digest.hexdigest()


def is_projection(name: str) -> bool:
    """Paddle holds these as [in, out], and Hugging Face's files as [out, in]."""
    return name.endswith("_proj.weight")


def _stored_parameters(folder: Path, shape: Architecture) -> Iterator[tuple[str, _Stored]]:
    query_width, key_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    fused = {
        "qkv_proj": {"q_proj": query_width, "k_proj": key_width, "v_proj": key_width},
        # Despite its name, the gate comes first.
        "up_gate_proj": dict.fromkeys(("gate_proj", "up_proj"), shape.intermediate_size),
    }
    tensors = [
        _Stored(file, name, dimensions)
        for file in hub.weight_files(folder)
        for name, dimensions in stored_shapes(file).items()
        if not name.endswith("rotary_emb.inv_freq")
    ]
    paddle_layout = any(tensor.name.startswith("ernie.") for tensor in tensors)
    for tensor in tensors:
        name = tensor.name.replace("ernie.", "model.", 1)
        layer = name.split(".")[-2:][0]
        if paddle_layout and layer in fused and tensor.shape[-1] == sum(fused[layer].values()):
            start = 0
            for part, width in fused[layer].items():
                columns = slice(start, start := start + width)
                dimensions = [*tensor.shape[:-1], width]
                yield name.replace(layer, part), tensor._replace(shape=dimensions, columns=columns)
        elif name == _HEAD if paddle_layout else is_projection(name):
            yield name, tensor._replace(shape=tensor.shape[::-1], transposed=True)
        else:
            yield name, tensor
