"""`fastokens` in place of `tokenizers`, which defines the right ids, where they are shown equal."""

import json
from array import array
from typing import Any

from erniekit.data.text.vocabulary import ID_BYTES, Ids, PlainEncoder

_CHECK_EVERY = 256
_CONTROLS = bytes({*range(32), 127} - {*b"\n\t\r"})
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
    return StandIn(encode_batch, reference)


class StandIn:
    def __init__(self, encode_batch: Any, reference: PlainEncoder) -> None:
        self._encode_batch, self._reference = encode_batch, reference
        self._count = 0

    def __call__(self, text: str) -> Ids:
        return self.ids_of([text]).get(text) or self._reference(text)

    def ids_of(self, texts: list[str]) -> dict[str, Ids]:
        """Of those that it can be trusted with. Many at once are faster than one by one."""
        # The libraries differ on the newest Unicode characters and on rare control characters.
        texts = list(filter(_is_usual, texts))
        try:
            flat, offsets = self._encode_batch(texts, False, True)
        except ValueError:  # A byte that the vocabulary lacks.
            return {}
        bounds = [offset * ID_BYTES for offset in array("Q", offsets)]
        ids = {text: flat[start:end] for text, start, end in zip(texts, bounds, bounds[1:])}
        for text in texts[-self._count % _CHECK_EVERY :: _CHECK_EVERY]:
            if ids[text] != self._reference(text):
                raise StandInDisagrees
        self._count += len(texts)
        return ids


def _is_usual(text: str) -> bool:
    if text.isascii():
        return len(text.encode().translate(None, _CONTROLS)) == len(text)
    return text.replace("\n", "").replace("\t", "").replace("\r", "").isprintable()
