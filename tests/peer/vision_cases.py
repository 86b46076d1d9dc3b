"""The inputs of the vision models' goldens."""

import json
import random
import runpy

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
}
#: Wide, tall, small enough to be scaled up, and a strip.
SIZES = [(61, 40), (33, 90), (9, 5), (200, 7)]
#: For the rules alone, with the real models' limits.
MANY_SIZES = np.exp(np.random.RandomState(0).uniform(0, 8.3, (300, 2))).astype(int).tolist()
REAL_PROCESSORS = {
    "idefics3": {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
    "paddleocr_vl": {"patch_size": 14, "size": {"shortest_edge": 112896, "longest_edge": 1003520}},
    "qwen3_vl": {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}},
}
ANSWER_LENGTH = 6


def token_ids(folder, family):
    find = tiny.load_tokenizer(images.write_tokenizer(folder, family)).token_to_id
    tokens = {"image": "<image>"}
    if FAMILIES[family] is not _TILES:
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


def as_published(folder):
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
    return folder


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
    """Name -> the model's folder and its adapter's. `published` is a layout of PaddleOCR-VL."""
    base = images.write_model(folder / "base", family.replace("published", "paddleocr_vl"))
    if family == "published":
        as_published(base)
    common = [f"model_name_or_path={base}", f"train_dataset_path={images.write_mixed(folder)}"]
    common += ["learning_rate=1e-2", "lora_rank=2", "max_steps=3", "max_seq_len=999", "device=cpu"]
    common += ["batch_size=1"]
    for name, settings in TUNINGS.items():
        assert main(["train", *common, f"output_dir={folder / name}", *settings]) == 0
    assert main(["export", str(folder / "lora")]) == 0
    adapters = {name: [base, folder / name / "adapter"] for name in ("lora", "attention")}
    return {"full": [folder / "full/model"], "export": [folder / "lora/export"], **adapters}
