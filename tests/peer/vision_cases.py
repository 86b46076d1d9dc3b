"""The inputs of the vision models' goldens."""

import json
import random
import runpy
import shutil

import numpy as np
import safetensors.numpy
from peer.cases import HYBRID, WITH_SHARED_EXPERT
from support import images, tiny
from support.rows import write_rows
from support.running import ROOT

from erniekit.cli.main import main

REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TEXT = {
    "vocab_size": 304,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "pad_token_id": 0,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
_TILES = (
    {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _SIGLIP, "scale_factor": 2},
    {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
)
_GRID = {
    "patch_size": 4,
    "size": {"shortest_edge": 128, "longest_edge": 1200},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.5, 0.4, 0.3],
}
#: With these widths, no weight of an MLP or an expert fits in another's place or transposed.
_UNEQUAL = {key: value for key, value in _TEXT.items() if key != "head_dim"} | {
    "hidden_size": 32,
    "intermediate_size": 20,
}
_UNEQUAL_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 28,
    "patch_size": 4,
    "depth": 3,
    "num_heads": 2,
}


def _rope(*sections, **more):
    return {"rope_parameters": {"rope_theta": 50.0, "mrope_section": sections, **more}}


def _qwen3_5(experts, **more):
    rope = _rope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.4)
    tower = {"depth": 2, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 25}
    text = _TEXT | HYBRID | rope | experts
    return {"text_config": text, "vision_config": _TOWER | tower, **more}, _GRID


#: model_type -> its settings, and its image processor's.
FAMILIES = {
    "idefics3": _TILES,
    "smolvlm": _TILES,
    "qwen3_5": _qwen3_5({}, tie_word_embeddings=True),
    "qwen3_5_moe": _qwen3_5(WITH_SHARED_EXPERT),
    "paddleocr_vl": (
        {
            "text_config": _TEXT | _rope(2, 3, 3) | {"tie_word_embeddings": False},
            "vision_config": _SIGLIP,
            "tie_word_embeddings": False,
        },
        _GRID,
    ),
    "qwen3_vl": (
        {
            "text_config": _TEXT | _rope(4, 2, 2, mrope_interleaved=True),
            "vision_config": _TOWER
            | {"depth": 3, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 25}
            | {"deepstack_visual_indexes": [0, 1]},
            "tie_word_embeddings": True,
        },
        _GRID,
    ),
    "qwen2_5_vl": (
        {
            "text_config": _UNEQUAL | _rope(2, 3, 3),
            # Windows of 3 x 3 tokens, which no image here fills evenly.
            "vision_config": _UNEQUAL_TOWER
            | {"out_hidden_size": 32, "window_size": 24, "fullatt_block_indexes": [1]},
        },
        _GRID,
    ),
    "qwen3_vl_moe": (
        {
            "text_config": _UNEQUAL
            | _rope(6, 3, 3, mrope_interleaved=True)
            | {"head_dim": 24, "num_experts": 5, "num_experts_per_tok": 2}
            | {"moe_intermediate_size": 12, "mlp_only_layers": [1]},
            "vision_config": _UNEQUAL_TOWER
            | {"depth": 2, "out_hidden_size": 32, "num_position_embeddings": 25}
            | {"deepstack_visual_indexes": [0]},
        },
        _GRID,
    ),
    "ernie4_5_vl_moe": (
        {
            "text_config": _UNEQUAL
            | _rope(3, 3, 2)
            | {"moe_num_experts": 5, "moe_k": 2, "moe_intermediate_size": [12, 4]},
            "vision_config": _UNEQUAL_TOWER | {"depth": 2, "intermediate_size": 40},
        },
        _GRID,
    ),
}
#: Wide, tall, small enough to be scaled up, and a strip.
SIZES = [(61, 40), (33, 90), (9, 5), (200, 7)]
#: For the rules alone, with the real models' limits.
MANY_SIZES = np.exp(np.random.RandomState(0).uniform(0, 8.3, (300, 2))).astype(int).tolist()
REAL_PROCESSORS = {
    "idefics3": {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
    "paddleocr_vl": {"patch_size": 14, "size": {"shortest_edge": 112896, "longest_edge": 1003520}},
    "qwen3_vl": {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    "ernie4_5_vl_moe": {"patch_size": 14, "size": {"shortest_edge": 3136, "longest_edge": 4816896}},
}
ANSWER_LENGTH = 6


def token_ids(folder, family):
    find = tiny.load_tokenizer(images.write_tokenizer(folder, family)).token_to_id
    tokens = {"image": "<image>"}
    if family == "ernie4_5_vl_moe":
        tokens |= {"image_start": "<start>", "image_end": "<end>", "video": "<video>"}
    elif FAMILIES[family] is not _TILES:
        tokens |= {"vision_start": "<start>", "vision_end": "<end>", "video": "<video>"}
    return {f"{name}_token_id": find(text) for name, text in tokens.items()}


def _said(role, *parts):
    content = [{"type": "text", "text": p} if p else {"type": "image"} for p in parts]
    return {"role": role, "content": content}


def write_conversation(folder):
    """One row of two turns with all of SIZES, in TRL's form."""
    names = images.draw_files(folder := folder / "talk", len(SIZES), SIZES)
    messages = [
        _said("user", None, None, "the cat?"),
        # No token joins these to a space that ends the prompt, which only we would keep apart.
        _said("assistant", "Red"),
        _said("user", "and", None, "or", None),
        _said("assistant", "A dog sat"),
    ]
    row = {"messages": messages, "images": [str(folder / name) for name in names]}
    return write_rows(folder / "row.jsonl", [row]), row


def _as_paddleocrs_repository(folder):
    """PaddleOCR-VL as its makers have it: flat, with unused tensors, and with its own code."""
    settings = json.loads((folder / "config.json").read_text())
    text = settings.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "default", "rope_type": "default", "mrope_section": rope["mrope_section"]}
    settings = text | settings | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    settings["vision_config"] |= {"model_type": "paddleocr_vl", "temporal_patch_size": 2}
    settings["auto_map"] = {"AutoModelForCausalLM": "modeling.Model"}
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "modeling.py").write_text("raise SystemExit('A model\\'s own code was run.')\n")
    given = json.loads((folder / "preprocessor_config.json").read_text())
    least, most = map(given.pop("size").get, ("shortest_edge", "longest_edge"))
    given |= {"min_pixels": least, "max_pixels": most}
    (folder / "preprocessor_config.json").write_text(json.dumps(given))
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in ("embeddings.packing_position_embedding.weight", "head.probe"):
        weights[f"visual.vision_model.{name}"] = np.arange(6, dtype=np.float32).reshape(2, 3)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _as_qwen2_5s_repository(folder):
    """A flat config, whose RoPE has the type `mrope` and whose window is turned off."""
    settings = json.loads((folder / "config.json").read_text())
    text = settings.pop("text_config")
    rope = text.pop("rope_parameters")
    settings = text | settings | {"rope_theta": rope["rope_theta"], "sliding_window": 9}
    settings["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    (folder / "config.json").write_text(json.dumps(settings))


def _as_qwen3_moes_repository(folder):
    """Stacks of experts that are [experts, in, out]."""
    weights = safetensors.numpy.load_file(file := folder / "model.safetensors")
    stacks = {name: w.swapaxes(1, 2).copy() for name, w in weights.items() if ".experts." in name}
    safetensors.numpy.save_file(weights | stacks, file, {"format": "pt"})


def _as_ernies_paddle_repository(folder):
    """Linear layers that are [in, out], of which the decoder's are fused."""
    weights = {}
    for name, weight in safetensors.numpy.load_file(file := folder / "model.safetensors").items():
        is_kept = any(part in name for part in ("embed_tokens", "moe_statics", ".gate."))
        name = f"ernie.{name.removeprefix('model.')}" if name.startswith("model.") else name
        weights[name] = weight if is_kept else weight.T.copy()
    for fused, parts in (("qkv", "qkv"), ("up_gate", ("gate", "up"))):
        for name in [name for name in weights if f".{parts[0]}_proj" in name]:
            columns = [weights.pop(name.replace(f".{parts[0]}_", f".{part}_")) for part in parts]
            weights[name.replace(f".{parts[0]}_", f".{fused}_")] = np.concatenate(columns, axis=1)
    safetensors.numpy.save_file(weights, file, {"format": "np"})


#: A layout of published files -> its family, and what turns that family's model into it.
LAYOUTS = {
    "published": ("paddleocr_vl", _as_paddleocrs_repository),
    "qwen2_5_vl published": ("qwen2_5_vl", _as_qwen2_5s_repository),
    "qwen3_vl_moe published": ("qwen3_vl_moe", _as_qwen3_moes_repository),
    "ernie -Paddle": (images.FLAT_ERNIE, _as_ernies_paddle_repository),
}
#: What is tuned and saved.
WRITTEN = [*images.KINDS, images.FLAT_ERNIE, *LAYOUTS]


def family_of(name):
    return LAYOUTS[name][0] if name in LAYOUTS else name


def write_model(folder, name):
    """The model of a family, or of one of LAYOUTS."""
    images.write_model(folder, family_of(name))
    if name in LAYOUTS:
        LAYOUTS[name][1](folder)
    return folder


def for_transformers(folder, target):
    """The model in `folder`. For ERNIE's flat config, its weights with the native one."""
    if json.loads((folder / "config.json").read_text())["model_type"] != images.FLAT_ERNIE:
        return folder
    shutil.copy(folder / "model.safetensors", images.write_model(target, images.ERNIE))
    return target


def routed_rows(folder):
    """One-answer rows in TRL's form. Some share an image, and some have none."""
    files = [str(folder / name) for name in images.draw_files(folder, 3)]
    rows = [
        {"messages": [_said("user", None, question), _said("assistant", answer)], "images": [file]}
        for file in files
        for question, answer in (("the cat?", "Red"), ("the dog?", "A dog sat"))
    ]
    texts = ([_said("user", word), _said("assistant", "Yes")] for word in ("cat?", "the red dog?"))
    return rows + [{"messages": messages, "images": []} for messages in texts]


def real_rows(folder):
    """For a longest edge: each row's question, answer and file."""
    drawing = runpy.run_path(str(ROOT / "examples/draw_receipts.py"))
    chance, rows = random.Random(0), []
    for name, cut in (("whole.png", 1), ("wide.png", 3)):
        facts, lines = drawing["invent"](chance)
        drawing["printed"](lines[: len(lines) // cut], chance).save(folder / name)
        rows.append(("What is the invoice number?", facts["invoice"], str(folder / name)))
    return {512: rows, 1024: rows[1:]}


#: What is tuned for the peers to load.
TUNINGS = {
    "full": ["fine_tuning=Full", "freeze_config=freeze_vision"],
    "lora": [],
    "attention": ["lora_target_modules=q_proj,k_proj,v_proj,o_proj"],
}


def tuned_models(folder, family):
    """Name -> the model's folder and its adapter's."""
    base = write_model(folder / "base", family)
    common = [f"model_name_or_path={base}", f"train_dataset_path={images.write_mixed(folder)}"]
    common += ["learning_rate=1e-2", "lora_rank=2", "max_steps=3", "max_seq_len=999", "device=cpu"]
    common += ["batch_size=1"]
    for name, settings in TUNINGS.items():
        assert main(["train", *common, f"output_dir={folder / name}", *settings]) == 0
    assert main(["export", str(folder / "lora")]) == 0
    adapters = {name: [base, folder / name / "adapter"] for name in ("lora", "attention")}
    return {"full": [folder / "full/model"], "export": [folder / "lora/export"], **adapters}
