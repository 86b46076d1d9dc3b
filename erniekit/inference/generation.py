"""Answers from a decoder, token by token, with a key/value cache."""

from collections.abc import Collection, Iterator

import numpy as np
import paddle

from erniekit.data.text.tokenizer import Tokenizer
from erniekit.models.decoder import Decoder
from erniekit.ops.attention import CachedAttention

# Bounds the attention square while a long prompt is read.
_PROMPT_CHUNK = 512


def generate(
    decoder: Decoder,
    prompt: list[int],
    stop_ids: Collection[int],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
) -> Iterator[int]:
    """Yield ids up to, and without, a stop token. At temperature 0, always the likeliest."""
    decoder.eval()
    attend, random = CachedAttention(decoder.config), np.random.default_rng()
    pending, depth = np.array(prompt, np.int64), 0
    for _ in range(max_new_tokens):
        with paddle.no_grad():
            for ids in np.split(pending, range(_PROMPT_CHUNK, len(pending), _PROMPT_CHUNK)):
                depths = np.arange(depth, depth := depth + len(ids))
                hidden = decoder.hidden_states(ids, depths, attend, [len(ids) - 1])
            logits = paddle.matmul(hidden, decoder.head_weight, transpose_y=True)
        scores = logits.astype("float32").numpy()[0]
        if temperature:  # The largest score after Gumbel noise is a draw from the softmax.
            scores = scores / temperature + random.gumbel(size=len(scores))
        token = int(scores.argmax())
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
