"""PaddleOCR's label files: on each line an image's path, a tab, and its text."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import IO

from erniekit.data.sources.records import MAX_RECORD_CHARS, TOO_LARGE, DataWarning, Record

PROMPT = "OCR:"
#: The field that has a detection label as it is written.
BOXES = "detection_boxes"
IMAGE_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".gif",
    ".ppm",
    ".pgm",
)
NO_TAB = "The line has no tab. Write an image's path, a tab and the text."
_THIRD_COLUMN = (
    "The line has a third column. Keep the path and the text, or give the table a header "
    "that has image, prompt and completion."
)
_SUFFIX = f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_LABELLED = re.compile(rf"(?i)[^\t]+{_SUFFIX}([\"']\s*\])?\s*?\t")
_WITHOUT_TAB = re.compile(rf"(?i)\S+{_SUFFIX}[ ,;|]")
_OF_BOXES = re.compile(r"""\s*\[\s*(\]\s*$|\{.*["'](transcription|points)["'])""")
_LINES_ABOVE = 3
_UNREADABLE_BOX = "###"


def has_labels(start: str) -> bool:
    """Whether one of a text's first lines is such a label."""
    lines = filter(str.strip, start.split("\n", 100))
    return any(_LABELLED.match(line) for _, line in zip(range(_LINES_ABOVE), lines))


def lacks_tabs(start: str) -> bool:
    """Whether a text begins like labels that have another separator."""
    return bool(_WITHOUT_TAB.match(start))


def label_records(text: IO[str]) -> Iterator[Record | DataWarning]:
    has_begun = False
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS + 1), ""), 1):
        path, tab, label = line.removesuffix("\n").partition("\t")
        has_begun |= bool(_LABELLED.match(line))
        if len(line) > MAX_RECORD_CHARS:
            yield Record(number, fault=TOO_LARGE)
            while line and not line.endswith("\n"):
                line = text.readline(MAX_RECORD_CHARS)
        elif not line.strip():
            continue
        elif not has_begun:
            yield DataWarning(number, "This line stands above the labels, and is not read.")
        elif not tab:
            yield Record(number, fault=NO_TAB)
        elif "\t" in (label := label.rstrip("\t")):
            yield Record(number, fault=_THIRD_COLUMN)
        elif not _OF_BOXES.match(label):
            yield from _rows(number, path, {"completion": label})
        elif texts := _texts_of_boxes(label):
            yield from _rows(number, path, {"completion": "\n".join(texts), BOXES: label})
        else:
            fault = "The detection label is damaged, or has no box with a text. Fix or remove it."
            yield Record(number, fault=fault)


def _rows(number: int, path: str, fields: dict[str, str]) -> Iterator[Record]:
    """A list of paths names images with the same label, which are shown one at a time."""
    paths = [path]
    if path.strip()[:1] + path.strip()[-1:] == "[]":
        with contextlib.suppress(ValueError, RecursionError):
            paths = json.loads(path)
    for one in paths or [path]:
        yield Record(number, {"image": one, "prompt": PROMPT, **fields})


def _texts_of_boxes(label: str) -> list[str]:
    try:
        texts = [box["transcription"] for box in json.loads(label, parse_int=str, parse_float=str)]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    are_texts = all(isinstance(text, str) for text in texts)
    return [text for text in texts if are_texts and text != _UNREADABLE_BOX]
