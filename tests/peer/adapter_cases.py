"""The inputs of the goldens for `peft`'s adapters, and for ours with more than LoRA in them."""

import numpy as np
from peer import cases
from support import tiny
from support.rows import chat, random_pairs, write_rows

FOLDER = cases.GOLDENS / "pefts"
IDS = [5, 3, *cases.IDS[:6]]
TIED, UNTIED, ROUTED = "qwen3", "qwen2", "ernie4_5_moe"
_TABLES = ["embed_tokens", "lm_head"]
_PATTERNS = {
    "target_modules": ["q_proj", "down_proj"],
    "rank_pattern": {r"layers\.1\..*q_proj": 3},
    "alpha_pattern": {"down_proj": 1},
}
#: A name -> a family, the size that its vocabulary is given, and `peft`'s options.
PEFTS = {
    "patterns": (UNTIED, None, _PATTERNS | {"use_rslora": True}),
    "one-layer": (UNTIED, None, {"layers_to_transform": [1], "init_lora_weights": "gaussian"}),
    "head": (UNTIED, None, {"modules_to_save": ["lm_head", "norm", "k_proj"]}),
    "biases": (UNTIED, None, {"bias": "all"}),
    "untying": (TIED, None, {"modules_to_save": ["lm_head"]}),
    "staying-tied": (TIED, None, {"modules_to_save": _TABLES, "ensure_weight_tying": True}),
    "grown": (TIED, 400, {"modules_to_save": _TABLES}),
    "shrunk": (TIED, 300, {}),
    "tokens": (TIED, None, {"trainable_token_indices": [5, 3]}),
    "heads-tokens": (TIED, None, {"trainable_token_indices": {"lm_head": [5, 3]}}),
    "grown-tokens": (UNTIED, 386, {"trainable_token_indices": dict.fromkeys(_TABLES, [385, 3])}),
    "on-tables": (TIED, None, {"target_modules": [*_TABLES, "v_proj"]}),
    "on-tied-tables": (TIED, None, {"target_modules": _TABLES, "ensure_weight_tying": True}),
    "on-router": (ROUTED, None, {"target_modules": ["q_proj", "gate"]}),
    "whole-experts": (ROUTED, None, {"modules_to_save": ["layers.1.mlp.gate", "experts"]}),
    "on-experts": (ROUTED, None, {"target_modules": ["q_proj", "gate_proj", "up_proj"]}),
}
#: A name -> a family, and the settings that it is tuned with.
OURS = {
    "tied-whole": (TIED, ["modules_to_save=lm_head,norm,layers.0.mlp"]),
    "untied-whole": (UNTIED, ["modules_to_save=embed_tokens,k_proj", "freeze_modules=layers.1-1"]),
    "router": (ROUTED, ["modules_to_save=gate", "moe_use_aux_free=false"]),
    "sinks-and-stacks": (
        "gpt_oss",
        ["modules_to_save=layers.0.self_attn,layers.1.mlp.experts,router"],
    ),
    "gemmas-own": ("gemma4_text", ["modules_to_save=router,embed_tokens_per_layer"]),
    "untied-rows": (TIED, ["new_special_tokens=<a>", f"adapter_name_or_path={FOLDER}/untying"]),
    "rows": (UNTIED, ["new_special_tokens=<a>,<b>"]),
}


def tuned(name, folder):
    """Its base, and a run that goes on from one of `peft`'s adapters or is one of ours."""
    family, settings = OURS.get(name) or (PEFTS[name][0], [f"adapter_name_or_path={FOLDER / name}"])
    base = cases.with_tokenizer(family, folder / "base")
    return base, cases.tune(folder / "job", base, "max_steps=2", "learning_rate=2e-2", *settings)


def shortened(logits):
    """The columns of the first tokens, and of the last."""
    return np.delete(np.array(logits), np.s_[24:-8], 1)


# SFT with new tokens, and then DPO on its adapter.

CHAIN_ROWS = [chat(f"{n} cat", f"<plan>{n} dog</plan>sat") for n in range(12)]
CHAIN_PAIRS = [pair | {"chosen": f"<plan>{pair['chosen']}</plan>"} for pair in random_pairs(8)]


def chain(folder):
    """The two runs. The base has no spare row, so its tables grow."""
    base = tiny.write_model(folder / "base", has_head=True, vocabulary=292)
    tiny.write_tokenizer(base, tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    rows = write_rows(folder / "rows.jsonl", CHAIN_ROWS)
    new = ["new_special_tokens=<plan>,</plan>", f"train_dataset_path={rows}"]
    first = cases.tune(folder / "sft", base, *new)
    pairs = write_rows(folder / "pairs.jsonl", CHAIN_PAIRS)
    data = [f"{split}_dataset_path={pairs}" for split in ("train", "eval")]
    return first, cases.tune(
        folder / "dpo", base, "stage=DPO", f"adapter_name_or_path={first}", *data
    )
