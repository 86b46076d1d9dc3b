"""The inputs of each golden. `renew.py` gives them to the peers, and the tests give them to us."""

import json
import math
import re
import shutil
from unittest import mock

import ml_dtypes
import numpy as np
import safetensors.numpy
from support import tiny
from support.marks import slow
from support.rows import chat, random_chats, random_pairs, write_rows
from support.running import ROOT

from erniekit import registry
from erniekit.cli.main import main

GOLDENS = ROOT / "tests/goldens"


def golden(name):
    return json.loads((GOLDENS / f"{name}.json").read_text())


def expected_arrays(folder):
    return safetensors.numpy.load_file(folder / "expected.safetensors")


# Model families.

# Without 0, which is padding to ERNIE in `transformers` and so gets no gradient there.
IDS = np.random.RandomState(0).randint(1, 96, size=150).tolist()
SIZES = {
    "vocab_size": 96,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
_FLOAT32, _SHARDED = {"dtype": "float32"}, {"dtype": "bfloat16", "max_shard_size": "5KB"}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_ROUTED = {"num_hidden_layers": 3, "head_dim": 8, "moe_intermediate_size": 12}
_BFLOAT16 = {"dtype": "bfloat16"}
#: The tokens that these families name by default are beyond this vocabulary.
_NO_TOKENS = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
_WINDOWS = {"sliding_window": 11, "num_hidden_layers": 3}
_LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e3,
    "partial_rotary_factor": 0.6,
    "short_factor": [1.0, 1.4, 2.5],
    "long_factor": [3.0, 5.0, 9.0],
}
_GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e3, "factor": 8.0},
}
_SIGMOID_ROUTED = {
    **{"num_hidden_layers": 3, "first_k_dense_replace": 1, "moe_intermediate_size": 20},
    **{"n_routed_experts": 9, "num_experts_per_tok": 4, "n_shared_experts": 2},
    **{"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.7},
}
_LATENT = {
    **{"num_key_value_heads": 4, "q_lora_rank": 13, "kv_lora_rank": 11},
    **{"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 5},
}
_GEMMA4 = {
    **_NO_TOKENS,
    **{"sliding_window": 11, "head_dim": 10, "global_head_dim": 14},
    **{"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": SIZES["vocab_size"]},
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e3,
            "partial_rotary_factor": 0.5,
        },
    },
}
#: The last two layers share the keys and values of the second and the third.
_SHARED_KV = {
    **{"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "layer_types": [
        f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")
    ],
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA_TOWER = {
    **{"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1},
    **{"num_attention_heads": 1, "patch_size": 2},
}
HYBRID = {
    **{"num_hidden_layers": 3, "head_dim": 20, "linear_conv_kernel_dim": 4},
    **{"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    **{"linear_num_key_heads": 3, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 7, "linear_value_head_dim": 11},
    "rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.4},
    # A random head's result can be near 0, and its norm would then magnify float32's rounding.
    "rms_norm_eps": 0.01,
}
WITH_SHARED_EXPERT = {
    **{"num_experts": 5, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 12, "shared_expert_intermediate_size": 28},
}
#: model_type -> its settings besides SIZES, and how `transformers` saves it. A name with "+" is
#: a second case of the family before that.
FAMILIES = {
    "llama": ({"rope_parameters": _LLAMA3_ROPE, "mlp_bias": True, "head_dim": 8}, _FLOAT32),
    "qwen2": ({}, _SHARDED),
    "qwen3": ({"head_dim": 8, "tie_word_embeddings": True}, _FLOAT32),
    "ernie4_5": ({"head_dim": 8}, {"dtype": "bfloat16"}),
    "granite": (_GRANITE, _FLOAT32),
    "ernie4_5_moe": (
        _ROUTED | {"moe_num_experts": 6, "moe_k": 2, "moe_num_shared_experts": 3},
        {"dtype": "bfloat16"},
    ),
    "qwen3_moe": (
        _ROUTED
        | {"num_experts": 5, "num_experts_per_tok": 3}
        | {"mlp_only_layers": [1], "norm_topk_prob": True},
        _FLOAT32,
    ),
    "granitemoe": (_GRANITE | {"num_local_experts": 4}, {"dtype": "bfloat16"}),
    "qwen3+yarn": (
        {"head_dim": 10, "rope_parameters": _YARN, "max_position_embeddings": 512},
        _BFLOAT16,
    ),
    "mistral": ({"sliding_window": 11, "head_dim": 10}, _BFLOAT16),
    "qwen3_5_text": (HYBRID | {"tie_word_embeddings": True, "attention_bias": True}, _BFLOAT16),
    "qwen3_5_moe_text": (HYBRID | WITH_SHARED_EXPERT, _BFLOAT16),
    "olmo2": (_NO_TOKENS, _BFLOAT16),
    "olmo3": (
        _NO_TOKENS
        | _WINDOWS
        | _LAYER_TYPES
        | {"rope_scaling": _YARN | {"attention_factor": 1.2}, "max_position_embeddings": 512},
        _BFLOAT16,
    ),
    "smollm3": (_NO_TOKENS | {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]}, _BFLOAT16),
    "phi3": (
        _NO_TOKENS
        | {"hidden_size": 40, "sliding_window": 13, "rope_parameters": _LONGROPE}
        | {"original_max_position_embeddings": 512, "max_position_embeddings": 4096},
        _BFLOAT16,
    ),
    "gemma3_text": (
        _NO_TOKENS
        | _WINDOWS
        | _LAYER_TYPES
        | {"head_dim": 10, "query_pre_attn_scalar": 7, "rope_parameters": _GEMMA_ROPES}
        | {"final_logit_softcapping": 3.0},
        _BFLOAT16,
    ),
    "gemma4_text": (
        _GEMMA4
        | _SHARED_KV
        | _KEYS_AS_VALUES
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3}
        | {"moe_intermediate_size": 4, "final_logit_softcapping": 3.0},
        _BFLOAT16,
    ),
    "gemma4_text+plain": (
        _GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_bias": True},
        _BFLOAT16,
    ),
    "gemma3": (
        {
            "text_config": SIZES | _NO_TOKENS | {"head_dim": 10, "sliding_window": 11},
            "vision_config": _GEMMA_TOWER | {"image_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
        _BFLOAT16,
    ),
    "gemma4": (
        {
            "text_config": SIZES
            | _GEMMA4
            | {"num_hidden_layers": 3, "num_kv_shared_layers": 1}
            | {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
            | {
                "pad_token_id": 0,
                "use_bidirectional_attention": "vision",
                "final_logit_softcapping": 3.0,
            },
            "vision_config": _GEMMA_TOWER
            | {"num_key_value_heads": 1, "head_dim": 4, "position_embedding_size": 2}
            | {"use_clipped_linears": True},
        },
        _BFLOAT16,
    ),
    "gpt_oss": (
        {"sliding_window": 11, "head_dim": 10, "intermediate_size": 12}
        | {"num_local_experts": 5, "num_experts_per_tok": 3}
        | {"swiglu_limit": 0.6, "swiglu_alpha": 1.4}  # A limit that many values pass.
        | {"rope_parameters": _YARN | {"truncate": False}, "max_position_embeddings": 512},
        _BFLOAT16,
    ),
    "glm4_moe": (
        _NO_TOKENS
        | _SIGMOID_ROUTED
        | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True},
        _BFLOAT16,
    ),
    "glm4_moe_lite": (
        _NO_TOKENS | _SIGMOID_ROUTED | _LATENT | {"q_lora_rank": None, "v_head_dim": 21},
        _BFLOAT16,
    ),
    "deepseek_v3": (
        _NO_TOKENS
        | _SIGMOID_ROUTED
        | _LATENT
        | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}
        | {"max_position_embeddings": 512},
        _BFLOAT16,
    ),
}
#: The others have their goldens from vision_cases.py.
TEXT_FAMILIES = [name for name in registry.FAMILIES if name not in registry.PROCESSORS]
#: Those whose longer tests are in the quick suite. Others in it have most parts of the rest.
QUICK_FAMILIES = [name for name in TEXT_FAMILIES if name not in ("gemma3", "gemma4_text")]
TEXT_CASES = [name if name in QUICK_FAMILIES else slow(name) for name in TEXT_FAMILIES]
SECOND_CASES = [name for name in FAMILIES if "+" in name]
#: What docs/architecture.md adds as its example.
EXAMPLE_FAMILIES = {"ministral": (_WINDOWS | _LAYER_TYPES | {"head_dim": 10}, _BFLOAT16)}
#: Two long prefixes, one inside the other, a copy, a prompt that begins another, and strangers.
PROMPTS = [
    *(IDS[:100] + IDS[n : n + 3 * n] for n in range(1, 8)),
    *(IDS[:140] + [n] for n in (1, 2, 2)),
    *(IDS[:100], IDS[::-1] * 3, IDS[50:53], [7]),
]
ANSWER_LENGTH = 12


def config_of(name, settings):
    """A multimodal model has its sizes in `text_config`."""
    sizes = {} if "text_config" in settings else SIZES
    return sizes | settings | {"model_type": name.partition("+")[0]}


def family_folder(name):
    return GOLDENS / "families" / name


def with_tokenizer(name, target):
    """A family's model with the tiny tokenizer, and with shifted copies of rows until it fits."""
    tiny.write_tokenizer(shutil.copytree(family_folder(name), target))
    settings = json.loads((target / "config.json").read_text())
    decoder = settings.get("text_config", settings)
    decoder |= {key: 4 * size for key, size in decoder.items() if key.startswith("vocab_size")}
    (target / "config.json").write_text(json.dumps(settings))
    for file in target.glob("model*.safetensors"):
        weights = safetensors.numpy.load_file(file)
        tables = {
            n: np.concatenate([np.roll(w, shift, 1) for shift in range(4)])
            for n, w in weights.items()
            if w.shape[:1] == (SIZES["vocab_size"],)
        }
        safetensors.numpy.save_file(weights | tables, file)
    return target


def as_paddle_layout(source, target):
    """ERNIE as its `-Paddle` repositories hold it."""
    stored = safetensors.numpy.load_file(source / "model.safetensors")
    weights = {
        name.replace("model.", "ernie."): weight.T if re.search(r"proj|gate\.", name) else weight
        for name, weight in stored.items()
    }
    for fused, parts in (("qkv", "qkv"), ("up_gate", ("gate", "up"))):
        for name in [name for name in weights if f".{parts[0]}_proj" in name]:
            columns = [weights.pop(name.replace(f".{parts[0]}_", f".{part}_")) for part in parts]
            weights[name.replace(f".{parts[0]}_", f".{fused}_")] = np.concatenate(columns, axis=1)
    assert all(weight.dtype == ml_dtypes.bfloat16 for weight in weights.values())
    target.mkdir(parents=True)
    raw = {name: np.ascontiguousarray(weight).view(np.uint16) for name, weight in weights.items()}
    safetensors.numpy.save_file(raw, target / "model.safetensors")
    for file in source.glob("*.json"):
        shutil.copy(file, target)
    return target


# What we write for the peers to load.

ADAPTERS = {"plain": [], "rslora": ["rslora=true", "lora_plus_scale=4", "recompute=true"]}
QUESTION = [{"role": "user", "content": "the cat"}]


def _erniekit(*words):
    assert main([str(word) for word in words]) == 0


def export_families(folder):
    """Each family, and ERNIE's other layout, through `erniekit export`, in several shards."""
    bases = {n: shutil.copytree(family_folder(n), folder / "bases" / n) for n in FAMILIES}
    bases["ernie4_5-paddle"] = as_paddle_layout(bases["ernie4_5"], folder / "bases/paddle")
    with mock.patch("erniekit.checkpoint.saving.SHARD_BYTES", 20_000):
        for name, base in bases.items():
            _erniekit("export", tiny.write_tokenizer(base), "--output", folder / name)
    return {name: folder / name for name in bases}


def tune(folder, model, *settings):
    """A few steps on the tiny model. Returns the run's folder."""
    folder.mkdir()
    rows = write_rows(folder / "rows.jsonl", random_chats(20))
    common = [f"model_name_or_path={model}", f"train_dataset_path={rows}", "max_seq_len=160"]
    common += ["learning_rate=3e-3", "lora_rank=2", "max_steps=6", "batch_size=1", "device=cpu"]
    _erniekit("train", *common, f"output_dir={folder}/run", *settings)
    return folder / "run"


def tune_family(name, folder):
    """A default LoRA run on a family's model. Returns that model's folder and the run's."""
    base = with_tokenizer(name, folder / f"{name}-base")
    return base, tune(folder / name, base, "learning_rate=2e-2", "max_steps=2", "do_eval=false")


def form(folder):
    """All that a loader sees in a folder, but the weights' values and where its base model is."""

    def content(path):
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "np") as file:
                parts = {name: file.get_slice(name) for name in sorted(file.keys())}
                shapes = {name: f"{p.get_dtype()} {p.get_shape()}" for name, p in parts.items()}
                return (file.metadata() or {}) | shapes
        if path.name in (
            "tokenizer.json",
            "erniekit.json",
            "README.md",
        ):  # A copy, and two of ours.
            return None
        if path.suffix == ".json":
            return json.loads(path.read_text()) | {"base_model_name_or_path": None}
        return path.read_text()

    return {path.name: c for path in sorted(folder.iterdir()) if (c := content(path)) is not None}


# AdamW's curve.

CURVE_SETTINGS = ["lr_scheduler_type=cosine", "warmup_steps=2", "min_lr=1e-3", "weight_decay=0.5"]
CURVE_RATES = [0, 1.5e-3, *(1e-3 + 1e-3 * (1 + math.cos(math.pi * n / 4)) for n in range(4))]
CURVE_ROWS = [chat(*(m["content"] for m in row["messages"][-2:])) for row in random_chats(12)]

# Preferences.

PAIRS = random_pairs(12)
#: Our setting -> TRL's.
DPO_VARIANTS = {
    "beta=0.3": {"beta": 0.3},
    "loss_type=ipo": {"loss_type": ["ipo"]},
    "sft_loss_ratio=0.5": {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
}
#: What docs/architecture.md adds as its example.
EXAMPLE_DPO_VARIANTS = {"loss_type=discopop": {"loss_type": ["discopop"]}}


def write_policy_and_reference(policy, reference):
    # TRL also trains what a template writes after the end of the turn, so this one writes nothing.
    template = tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>")
    for seed, folder in enumerate((reference, policy)):
        tiny.write_tokenizer(tiny.write_model(folder, seed), template)


# Real chat templates.

#: A template in TRL's wheel -> its model's end token, and the token that ends a turn.
REAL_TEMPLATES = {
    "llama3": ("<|end_of_text|>", "<|eot_id|>"),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "qwen2_5": ("<|im_end|>", "<|im_end|>"),
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "gemma": ("<eos>", "<end_of_turn>"),
    "gemma3": ("<eos>", "<end_of_turn>"),
    "phi3": ("<|endoftext|>", "<|end|>"),
    "deepseekv3": ("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "deepseek_r1_distill": ("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "glm4moe": ("<|endoftext|>", "<|endoftext|>"),
    "glm4_7": ("<|endoftext|>", "<|endoftext|>"),
}
_THINKERS = ("qwen3", "glm4moe", "glm4_7", "deepseekv3", "deepseek_r1_distill")
_CALLERS = ("llama3_1", "qwen2_5", "qwen3", "glm4moe", "glm4_7")


def write_real_template(folder, name):
    """A tiny tokenizer with that template and its tags."""
    file = ROOT / f".venv/templates/trl/chat_templates/{name}.jinja"
    assert file.is_file(), "The real templates are missing. `make test` fetches them."
    template, end = file.read_text(), REAL_TEMPLATES[name][0]
    tags = sorted({end, "<s>", *re.findall(r"<[|｜][^<>\s]+[|｜]>|<\w+_of_turn>", template)})
    thinking = ["<think>", "</think>"]
    return tiny.write_tokenizer(folder, template, tags, thinking, eos_token=end, bos_token="<s>")


def real_template_rows(name):
    yield chat("the cat", "one dog", "red?", "two dogs", system=None if name == "gemma" else "sat")
    if name in _THINKERS:
        row = chat("a cat", "three dogs", "sat?", "four dogs")
        for message, thought in zip(row["messages"][1::2], ("first thought", "second thought")):
            message["reasoning_content"] = thought
        yield row
    if name in _CALLERS:
        call = {"type": "function", "function": {"name": "find", "arguments": {"what": "cat"}}}
        schema = {"name": "find", "description": "Finds.", "parameters": {"type": "object"}}
        messages = [
            {"role": "user", "content": "where"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "here"},
            {"role": "assistant", "content": "found it"},
        ]
        yield {"messages": messages, "tools": [{"type": "function", "function": schema}]}


def real_template_turns(name):
    """Each answer's history, which ends with it, and the row's tools."""
    return [
        (row["messages"][: number + 1], row.get("tools"))
        for row in real_template_rows(name)
        for number, message in enumerate(row["messages"])
        if message["role"] == "assistant"
    ]


# The real model.

REAL_QUESTION = "Say hi in Chinese."


def held_out_tickets():
    lines = (ROOT / "examples/data/tickets-eval.jsonl").read_text().splitlines()
    return [json.loads(line)["messages"] for line in lines]
