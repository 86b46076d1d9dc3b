"""Images and rows with them, and the tiny vision models that `transformers` wrote."""

import base64
import io
import json
import shutil

import numpy as np
import safetensors.numpy
from PIL import Image
from support import tiny
from support.rows import chat, write_rows
from support.running import ROOT

_ROW_TAGS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
#: Like SmolVLM's: its prompt ends before the space, and an image stands right after the colon.
_SMOL = (
    "<|im_start|>{% for m in messages %}{{ m.role | title }}:"
    "{% if m.content[0].type != 'image' %} {% endif %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
#: Like PaddleOCR-VL's: it shows only parts, and a turn's images first.
_PADDLE = (
    "<|im_start|>{% for m in messages %}{{ m.role | title }}: "
    "{% for part in m.content if part.type == 'image' %}<start><image><end>{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "{{ '<|im_end|>' if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant: {% endif %}"
)
_QWEN = tiny.CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<start><image><end>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}",
)
#: Like ERNIE-4.5-VL's: it numbers the images.
_ERNIE = (
    "{% set seen = namespace(images=0) %}<|im_start|>{% for m in messages %}{{ m.role | title }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}{% set seen.images = seen.images + 1 %}"
    "{{ seen.images }}:<start><image><end>{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}{{ '<|im_end|>' if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant: {% endif %}"
)
#: A vision family -> its template.
TEMPLATES = {
    "idefics3": _SMOL,
    "smolvlm": _SMOL,
    "paddleocr_vl": _PADDLE,
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "ernie4_5_vl_moe": _ERNIE,
    "ernie4_5_moe_vl": _ERNIE.replace("<image>", "<|image@placeholder|>"),
}
#: One of each that differ in more than their name.
KINDS = (
    *("idefics3", "paddleocr_vl", "qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "ernie4_5_vl_moe"),
    *("qwen3_5", "qwen3_5_moe"),
)
#: ERNIE-4.5-VL's type in its published files, which `transformers` does not know, and in that.
FLAT_ERNIE, ERNIE = "ernie4_5_moe_vl", "ernie4_5_vl_moe"


def write_tokenizer(folder, family):
    specials = [
        "<image>",
        "<start>",
        "<end>",
        "<video>",
        "<fake_token_around_image>",
        "<global-img>",
    ]
    return tiny.write_tokenizer(folder, TEMPLATES[family], specials + _ROW_TAGS)


def golden_folder(family):
    return ROOT / "tests/goldens/vision" / family.replace(FLAT_ERNIE, ERNIE)


def write_model(folder, family):
    ignored = shutil.ignore_patterns("expected*")
    shutil.copytree(golden_folder(family), folder, ignore=ignored)
    if family == FLAT_ERNIE:
        _as_ernies_pt_repository(folder)
    return write_tokenizer(folder, family)


def _as_ernies_pt_repository(folder):
    native = json.loads((folder / "config.json").read_text())
    text, vision = native["text_config"], native["vision_config"]
    same = [key for key in text if key.endswith(("_size", "_heads", "_layers", "_eps", "_k"))]
    layers, width = text["num_hidden_layers"], vision["hidden_size"]
    settings = {key: text[key] for key in [*same, "moe_num_shared_experts"]} | {
        "model_type": FLAT_ERNIE,
        "architectures": native["architectures"],
        "im_patch_id": native["image_token_id"],
        **{key: native[key] for key in ("image_start_token_id", "image_end_token_id")},
        "moe_num_experts": [text["moe_num_experts"]] * 2,
        "moe_layer_start_index": [1, 1],
        "moe_layer_end_index": [layers + 1, layers],
        "rope_theta": text["rope_parameters"]["rope_theta"],
        "rope_3d": True,
        "freq_allocation": text["rope_parameters"]["mrope_section"][2],
        "spatial_conv_size": 2,
        "temporal_conv_size": 2,
        "vision_config": {key: vision[key] for key in ("depth", "num_heads", "patch_size")}
        | {"embed_dim": width, "mlp_ratio": vision["intermediate_size"] / width},
    }
    (folder / "config.json").write_text(json.dumps(settings))
    given = json.loads((folder / "preprocessor_config.json").read_text())
    least, most = map(given["size"].get, ("shortest_edge", "longest_edge"))
    given |= {"min_pixels": least, "max_pixels": most, "size": {"height": 224, "width": 224}}
    (folder / "preprocessor_config.json").write_text(json.dumps(given))
    weights = safetensors.numpy.load_file(file := folder / "model.safetensors")
    weights = {name.replace("model.vision_", "vision_"): own for name, own in weights.items()}
    safetensors.numpy.save_file(weights, file, {"format": "pt"})


def drawn(seed, size=(60, 40)):
    """Blocks of colour, so that resizing matters and the file stays small."""
    blocks = np.random.RandomState(seed).randint(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_uri(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def draw_files(folder, count, sizes=((60, 40), (30, 70), (60, 40))):
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        drawn(number, sizes[number % len(sizes)]).save(folder / f"images/{number}.png")
    return [f"images/{number}.png" for number in range(count)]


def about(images, *turns, **more):
    return chat(*turns, **more) | {"images": images}


def mixed_rows(folder, images=4):
    """Questions that share images, images behind the same words, two turns, and plain text."""
    names = draw_files(folder, images)
    rows = [
        about([name], f"<image>the {word}?", f"{word} {number}")
        for number, name in enumerate(names)
        for word in ("cat", "dog")
    ]
    rows.append(about(names[:2], "a <image> cat", "red", "and <image>", "sat"))
    return rows + [chat("the cat", "sat"), chat("the dog", "red")]


def mixed_pairs(folder, images=3):
    rows = [
        {
            "prompt": "<image>the cat?",
            "chosen": f"cat {number}",
            "rejected": "dog",
            "images": [name],
        }
        for number, name in enumerate(draw_files(folder, images))
    ]
    return [*rows, {"prompt": "the dog?", "chosen": "red", "rejected": "sat"}]


def write_mixed(folder, stage="SFT"):
    rows = mixed_pairs(folder) if stage == "DPO" else mixed_rows(folder)
    return write_rows(folder / f"images-{stage}.jsonl", rows)
