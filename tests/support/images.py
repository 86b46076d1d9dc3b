"""Images and rows with them, and the tiny vision models that `transformers` wrote."""

import base64
import io
import shutil

import numpy as np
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
#: A vision family -> its template.
TEMPLATES = {"idefics3": _SMOL, "smolvlm": _SMOL, "paddleocr_vl": _PADDLE, "qwen3_vl": _QWEN}
#: One of each that differ in more than their name.
KINDS = ("idefics3", "paddleocr_vl", "qwen3_vl")
TEMPLATES |= {"qwen3_5": _QWEN, "qwen3_5_moe": _QWEN}
KINDS += ("qwen3_5", "qwen3_5_moe")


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
    return ROOT / "tests/goldens/vision" / family


def write_model(folder, family):
    ignored = shutil.ignore_patterns("expected*")
    return write_tokenizer(shutil.copytree(golden_folder(family), folder, ignore=ignored), family)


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
