"""`fastokens` in place of `tokenizers`, which defines the right ids, where they are shown equal."""

import itertools
import json
from typing import Any

from erniekit.data.text.vocabulary import Ids, PlainEncoder

_CHECK_EVERY = 256
_PROBES = (
    "It's 12345.6 o'clock,\t's I'LL  say:\r\n\n  x  7 \n8 ½ ²",
    " 你好，世界！ こんにちは 안녕 Привет مرحبا नमस्ते e\u0301 é 👩🏽 ",
    "def f(a):\n\treturn a**2  # ...!!!\n\n\n    ",
)
# Digits, then GPT-2's pattern, as one pattern. `fastokens` runs it three times as fast.
_DIGITS_THEN_WORDS = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?=\p{N}|\z)|\s+(?!\S)|\s+"
)


class StandInDisagrees(Exception):
    """A spot check failed: whatever the stand-in has encoded must be done again."""


def with_stand_in(definition: dict[str, Any], reference: PlainEncoder) -> PlainEncoder:
    """A faster equal of `reference`, or `reference` itself for other kinds of tokenizer."""
    steps = definition["pre_tokenizer"] or {}
    steps = steps.get("pretokenizers", [steps])
    normalizer = definition["normalizer"] or {"type": "NFC"}
    if (
        definition["model"]["type"] != "BPE"
        or definition["model"].get("dropout")
        or steps[-1].get("type") != "ByteLevel"
        or steps[-1]["add_prefix_space"]
        or (normalizer["type"] != "NFC" and normalizer.get("normalizers") != [])
    ):
        return reference
    if steps[:-1] == [{"type": "Digits", "individual_digits": True}] and steps[-1]["use_regex"]:
        pattern = {"Regex": _DIGITS_THEN_WORDS}
        split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        steps = [split, steps[-1] | {"use_regex": False}]
        definition = definition | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}

    import fastokens

    try:
        encode_batch = fastokens.Tokenizer.from_json_str(json.dumps(definition)).encode_batch_flat
        if any(encode_batch([probe], False, True)[0] != reference(probe) for probe in _PROBES):
            return reference
    except ValueError:
        return reference
    calls = itertools.count()

    def encode(text: str) -> Ids:
        # The libraries differ on the newest Unicode characters and on rare control characters.
        if not text.replace("\n", "").replace("\t", "").replace("\r", "").isprintable():
            return reference(text)
        try:
            ids = encode_batch([text], False, True)[0]
        except ValueError:  # A byte that the vocabulary lacks.
            return reference(text)
        if next(calls) % _CHECK_EVERY == 0 and ids != reference(text):
            raise StandInDisagrees
        return ids

    return encode
