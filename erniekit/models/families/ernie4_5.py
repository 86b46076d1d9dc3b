"""Dense ERNIE 4.5, in the layouts of its `-PT` and `-Paddle` repositories."""

from collections.abc import Iterator, Mapping
from typing import Any

from erniekit.models.family import Family
from erniekit.models.shape import Shape
from erniekit.models.store.stored import Source, Stored


class Ernie45(Family):
    class_name = "Ernie4_5ForCausalLM"
    defaults = {
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    }

    def shape(self, given: Mapping[str, Any]) -> Shape:
        biases = dict.fromkeys(
            ("qkv_bias", "output_bias", "mlp_bias"), given.get("use_bias", False)
        )
        return Shape.read(given, rope_interleaved=True, **biases)

    def parameters(self, shape: Shape, tensors: list[Stored]) -> Mapping[str, Source]:
        if any(tensor.name.startswith("ernie.") for tensor in tensors):
            return dict(_from_paddle_layout(shape, tensors))
        return super().parameters(shape, tensors)


def _from_paddle_layout(shape: Shape, tensors: list[Stored]) -> Iterator[tuple[str, Stored]]:
    """Every linear layer is [in, out] there, and some lie side by side."""
    query_width = shape.num_attention_heads * shape.head_dim
    key_width = shape.num_key_value_heads * shape.head_dim
    for tensor in tensors:
        fused = {
            "qkv_proj": {"q_proj": query_width, "k_proj": key_width, "v_proj": key_width},
            # Despite its name, the gate comes first.
            "up_gate_proj": dict.fromkeys(("gate_proj", "up_proj"), sum(tensor.shape[-1:]) // 2),
        }
        path = tensor.name.replace("ernie.", "model.", 1)
        layer = path.split(".")[-2:][0]
        is_table = layer in ("embed_tokens", "moe_statics")
        tensor = tensor._replace(flipped=len(tensor.shape) == 2 and not is_table)
        if layer in fused and tensor.shape[-1] == sum(fused[layer].values()):
            start = 0
            for part, width in fused[layer].items():
                columns = slice(start, start := start + width)
                dimensions = [*tensor.shape[:-1], width]
                yield path.replace(layer, part), tensor._replace(shape=dimensions, columns=columns)
        else:
            yield path, tensor
