"""A small model with fixed weights and data, which gives the same numbers on any sound device."""

import itertools
import time
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.data.batches.flat import Flat
from erniekit.device import select_device
from erniekit.inference.attention import cached_attention
from erniekit.inference.cache import Cache
from erniekit.inference.groups import Stretch
from erniekit.models.decoder import Decoder
from erniekit.models.inputs import HostInput
from erniekit.models.rotary import Rope
from erniekit.models.shape import Shape
from erniekit.models.store.loading import unfilled
from erniekit.models.store.tensors import assign
from erniekit.ops import self_check as batch
from erniekit.ops.choice import choose_ops
from erniekit.ops.reference import Ops
from erniekit.runtime import Runtime

_SHAPE = Shape(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=batch.HEADS,
    num_key_value_heads=batch.KV_HEADS,
    head_dim=batch.HEAD_DIM,
    rms_norm_eps=1e-5,
    rope=Rope(rope_theta=10000.0),
    tie_word_embeddings=True,
)
_PROMPT, _ANSWER = 40, 4
_TIMED_SECONDS = 0.5


class Trial:
    """It makes its device the current one, so only the newest can be used."""

    def __init__(self, runtime: Runtime, ops: Ops | None = None) -> None:
        select_device(runtime.device)
        with unfilled(runtime.weight_dtype):
            self.model = Decoder(_SHAPE, ops or choose_ops(runtime, _SHAPE.head_dim))
        random = np.random.default_rng(0)
        for parameter in self.model.parameters():
            assign(parameter, random.normal(parameter.ndim == 1, 0.08, parameter.shape))
        ids, labels = random.integers(_SHAPE.vocab_size, size=(2, batch.LENGTH))
        scored = np.arange(_PROMPT, batch.LENGTH)
        self._flat = Flat(
            ids, batch.POSITIONS, batch.VISIBLE_UNTIL, [batch.LENGTH], scored, labels[scored]
        )
        self._adamw = paddle.optimizer.AdamW(
            1e-5, parameters=self.model.parameters(), multi_precision=True
        )

    def scores_and_gradients(self) -> list[NDArray[Any]]:
        scores = self._pass()
        return [_on_host(t) for t in (scores, *(p.grad for p in self.model.parameters()))]

    @paddle.no_grad()
    def plain_logits(self) -> NDArray[Any]:
        """After each of a few tokens that follow a prompt, from one pass over them all."""
        flat = Flat.of_sequence(self._flat.ids[: _PROMPT + _ANSWER])
        return _on_host(self.model.logits(self.model.upload(self.model.prepare(flat))))[_PROMPT:]

    @paddle.no_grad()
    def cached_logits(self) -> NDArray[Any]:
        """The same, as generation gets them: a token at a time, from a cache."""
        cache, logits = Cache(_SHAPE), []
        cache.grow(_PROMPT + _ANSWER)
        slots, decode = cache.take(_PROMPT + _ANSWER), self.model.decoding(1)
        for start, end in itertools.pairwise([0, *range(_PROMPT, _PROMPT + _ANSWER + 1)]):
            attention = cached_attention(self.model.ops, cache, [Stretch(slots[:end], end - start)])
            flat = Flat.of_sequence(self._flat.ids[start:end], start)
            compute = decode if start else self.model.logits
            logits.append(_on_host(compute(self.model.upload(HostInput(flat, attention)))))
        return np.concatenate(logits)[_PROMPT:]

    def step(self) -> None:
        scores = self._pass()
        self._adamw.step()
        self._adamw.clear_grad(set_to_zero=False)
        scores.numpy()  # Waits for the device.

    def tokens_per_second(self) -> float:
        self.step()
        steps, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < _TIMED_SECONDS:
            self.step()
            steps += 1
        return steps * batch.LENGTH / seconds

    def _pass(self) -> Tensor:
        scores = self.model(self.model.upload(self.model.prepare(self._flat)))
        scores.sum().backward()
        return scores


def _on_host(tensor: Tensor) -> NDArray[Any]:
    return tensor.astype("float32").numpy()
