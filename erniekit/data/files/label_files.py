"""PaddleOCR's label files: on each line a picture's path, a tab, and its text."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from erniekit.data.files.record import MAX_RECORD_CHARS, TOO_LARGE, Record, Remark

PROMPT = "OCR:"
NO_TAB = "The line has no tab. Write a picture's path, a tab and the text."
_SUFFIX = r"\.(png|jpe?g|bmp|webp|tiff?|gif|ppm|pgm)"
_LABELLED = re.compile(rf"(?i)[^\t]+{_SUFFIX}\s*?\t")
_WITHOUT_TAB = re.compile(rf"(?i)\S+{_SUFFIX}[ ,;|]")
_LINES_ABOVE = 3
_UNREADABLE_BOX = "###"


def has_labels(start: str) -> bool:
    """Whether one of a text's first lines is such a label."""
    lines = filter(str.strip, start.split("\n", 100))
    return any(_LABELLED.match(line) for _, line in zip(range(_LINES_ABOVE), lines))


def lacks_tabs(start: str) -> bool:
    """Whether a text begins like labels that have another separator."""
    return bool(_WITHOUT_TAB.match(start))


def label_records(text: IO[str]) -> Iterator[Record | Remark]:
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
            yield Remark(number, "This line stands above the labels, and is not read.")
        elif not tab:
            yield Record(number, fault=NO_TAB)
        elif "\t" in (label := label.rstrip("\t")):
            yield Record(number, fault="The line has a third column. Keep the path and the text.")
        else:
            if (boxes := _boxes(label)) is not None:
                yield Remark(
                    number, "Of detection labels, the texts are trained and not the boxes."
                )
                label = "\n".join(box for box in boxes if box != _UNREADABLE_BOX)
            yield Record(number, {"image": path, "prompt": PROMPT, "completion": label})


def _boxes(label: str) -> list[str] | None:
    """The texts of a detection label."""
    try:
        boxes: Any = json.loads(label) if '"transcription"' in label else None
        return [str(box["transcription"]) for box in boxes]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
