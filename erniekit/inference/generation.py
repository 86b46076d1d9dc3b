"""Answers from a model, token by token, with a key/value cache."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
import paddle

from erniekit.data.batches.flat import Flat
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.inference.cache import CachedAttention
from erniekit.models.inputs import HostInput
from erniekit.models.model import Model

# Bounds the attention square while a long prompt is read.
_PROMPT_CHUNK = 512


def generate(
    model: Model,
    prompt: list[int],
    stop_ids: Collection[int],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    random: np.random.Generator | None = None,
    agreed: Callable[[int], int] = int,
) -> Iterator[int]:
    """Yield ids up to, and without, a stop token. At temperature 0, always the likeliest.

    Ranks that generate together pass each token through `agreed`, so that they stop together.
    """
    model.eval()
    cache, random = CachedAttention(), np.random.default_rng(random)
    pending, depth = np.array(prompt, np.int64), 0
    for _ in range(max_new_tokens):
        for ids in np.split(pending, range(_PROMPT_CHUNK, len(pending), _PROMPT_CHUNK)):
            flat = Flat.of_sequence(ids, depth)._replace(scored=np.array([len(ids) - 1]))
            with paddle.no_grad():
                logits = model.logits(model.upload(HostInput(flat, cache)))
            depth += len(ids)
        scores = logits.astype("float32").numpy()[0]
        if temperature:  # The largest score after Gumbel noise is a draw from the softmax.
            scores = scores + temperature * random.gumbel(size=len(scores))
        token = agreed(int(scores.argmax()))
        if token in stop_ids:
            return
        yield token
        pending = np.array([token], np.int64)


def stream_text(tokenizer: Tokenizer, tokens: Iterator[int]) -> Iterator[str]:
    """Yield text as it becomes whole: one character can take several tokens."""
    ids: list[int] = []
    shown = 0
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids).rstrip("\ufffd")
        yield text[shown:]
        shown = max(shown, len(text))
    yield tokenizer.decode(ids)[shown:]
