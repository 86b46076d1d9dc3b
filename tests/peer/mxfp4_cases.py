"""A tiny gpt-oss in the form of the published ones, whose experts are in MXFP4."""

import json

import ml_dtypes
import numpy as np
import safetensors.numpy
from peer import cases
from support import tiny

FOLDER = cases.GOLDENS / "mxfp4"
IDS = cases.IDS[:20]
_HIDDEN, _INNER, _EXPERTS = 64, 96, 3
_CONFIG = {
    **{"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "vocab_size": 320},
    **{"hidden_size": _HIDDEN, "intermediate_size": _INNER, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "sliding_window": 7},
    **{"num_local_experts": _EXPERTS, "num_experts_per_tok": 2, "rope_theta": 150000},
    "max_position_embeddings": 131072,
    "rope_scaling": {
        **{"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0},
        **{"original_max_position_embeddings": 4096, "truncate": False},
    },
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
    },
}


def write_model(folder):
    random, layer = np.random.RandomState(0), "model.layers.0"
    shapes = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (320, _HIDDEN))
    for norm in ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"):
        shapes[f"{norm}.weight"] = (_HIDDEN,)
    linear = {"q": (128, _HIDDEN), "k": (64, _HIDDEN), "v": (64, _HIDDEN), "o": (_HIDDEN, 128)}
    matrices = {f"self_attn.{name}_proj": shape for name, shape in linear.items()}
    for name, shape in (matrices | {"mlp.router": (_EXPERTS, _HIDDEN)}).items():
        shapes |= {f"{layer}.{name}.weight": shape, f"{layer}.{name}.bias": shape[:1]}
    shapes[f"{layer}.self_attn.sinks"] = (2,)
    weights = {}
    for name, outputs, inputs in (("gate_up", 2 * _INNER, _HIDDEN), ("down", _HIDDEN, _INNER)):
        stack, blocks = f"{layer}.mlp.experts.{name}_proj", (_EXPERTS, outputs, inputs // 32)
        weights[f"{stack}_blocks"] = random.randint(0, 256, (*blocks, 16), np.uint8)
        weights[f"{stack}_scales"] = random.randint(119, 125, blocks, np.uint8)
        shapes[f"{stack}_bias"] = blocks[:2]
    for name, shape in shapes.items():
        weights[name] = random.normal("norm" in name, 0.1, shape).astype(ml_dtypes.bfloat16)
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    return tiny.write_tokenizer(folder)
