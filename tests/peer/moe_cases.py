"""The inputs of the goldens for mixtures of experts, besides their families' own."""

import json

import numpy as np
import safetensors.numpy
from peer import cases
from support import tiny

FOLDER = cases.GOLDENS / "mixtures"
IDS = cases.IDS[:8]
LAMBDAS = {"moe_aux_loss": 0.5, "moe_z_loss": 0.1, "moe_orthogonal_loss": 2.0}
#: One-answer rows, of which many share a system prompt and some a question.
ROWS = [
    {"messages": [*row["messages"][: 1 + (row["messages"][0]["role"] == "system")], answer]}
    for row in cases.random_chats(14)
    for answer in row["messages"][-1:]
]
#: A name -> a family, and the settings that it is tuned with.
RUNS = {
    "ernie": ("ernie4_5_moe", ["lora_dropout=0.1", "rslora=true"]),
    "ernie-down": ("ernie4_5_moe", ["lora_target_modules=down_proj,v_proj"]),
    "ernie-shared": ("ernie4_5_moe", ["lora_target_modules=shared_experts.*"]),
    "ernie-unbiased": ("ernie4_5_moe", ["moe_use_aux_free=false", "lora_target_modules=q_proj"]),
    "qwen": ("qwen3_moe", ["lora_target_modules=gate_proj,up_proj"]),
    "granite": ("granitemoe", []),
    "granite-experts": ("granitemoe", ["lora_target_modules=experts.*"]),
}
#: A name -> a family, and changes to its config.json.
SWITCHES = {
    "unnormalised": ("qwen3_moe", {"norm_topk_prob": False}),
    "clamped": ("ernie4_5_moe", {"moe_norm_min": 0.5}),
}


def samples_of(model):
    tokenizer = tiny.load_tokenizer(model)
    for *prompt, answer in (row["messages"] for row in ROWS):
        turns = (f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in prompt)
        text = "".join(turns) + "<|im_start|>assistant\n"
        ids = tokenizer.encode(f"{text}{answer['content']}<|im_end|>").ids
        yield ids, len(tokenizer.encode(text))


def write_model(family, folder, **changes):
    cases.with_tokenizer(family, folder)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))
    return folder


def write_ernie(folder, **changes):
    """With the layer for a second token, and two experts in each layer that nothing chooses."""
    write_model("ernie4_5_moe", folder, num_nextn_predict_layers=1, **changes)
    weights = safetensors.numpy.load_file(file := folder / "model.safetensors")
    for name, weight in list(weights.items()):
        if "e_score" in name:
            weights[name] = (weight - np.array([[0, 9, 0, 0, 0, 9]])).astype(weight.dtype)
        if ".layers.0." in name:
            weights[name.replace(".layers.", ".mtp_block.")] = -weight
    table = weights["model.embed_tokens.weight"]
    weights |= {f"model.mtp_{name}_norm.0.weight": table[0] for name in ("emb", "hidden")}
    weights["model.mtp_linear_proj.0.weight"] = table[:32].reshape(16, 32)
    safetensors.numpy.save_file(weights, file, {"format": "pt"})
    return folder
