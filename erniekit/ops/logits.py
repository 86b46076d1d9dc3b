"""A pass's logits, which stay on the device. The sampler fetches only a few numbers of each row."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

#: What is added to the logit of a token that is not allowed. Infinity would give NaN in a product.
MASKED_LOGIT = -1e30
#: For each byte of a bitmask, what it adds to the logits of its eight tokens.
MASK_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, MASKED_LOGIT).astype("f4")


class Candidates(NamedTuple):
    """The likeliest tokens of one row, the likeliest first. Masked tokens may be left out."""

    ids: NDArray[np.int64]
    logits: NDArray[np.float32]


class Logits:
    """Logits of [rows, vocabulary], with each operation done for all rows at once."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits if logits.dtype == paddle.float32 else logits.astype("float32")
        self.vocab_size: int = logits.shape[1]

    def copy(self) -> "Logits":
        return type(self)(self._logits.clone())

    def are_finite(self) -> NDArray[np.bool_]:
        """Return for each row whether it has neither NaN nor infinity."""
        return np.isfinite(self._logits.sum(1).numpy())

    def argmax(self) -> NDArray[np.int64]:
        return self._logits.argmax(1).numpy()

    def top(self, rows: Sequence[int], count: int) -> list[Candidates]:
        """Return the `count` likeliest tokens of each of these rows."""
        values, ids = paddle.topk(self._logits, min(count, self.vocab_size))
        return list(map(Candidates, ids.numpy()[rows], values.numpy()[rows]))

    def total_weights(
        self, rows: Sequence[int], maxima: Sequence[float], temperatures: Sequence[float]
    ) -> NDArray[Any]:
        """Return the softmax's denominator, the sum of exp((logits - maximum) / temperature)."""
        given = np.zeros((2, self._logits.shape[0], 1), np.float32)
        given[:, rows, 0] = maxima, np.reciprocal(temperatures, dtype=np.float32)
        shifts, scales = (paddle.to_tensor(column) for column in given)
        with paddle.amp.auto_cast(False):
            return ((self._logits - shifts) * scales).exp().sum(1).numpy()[rows]

    def take(self, rows: NDArray[Any], ids: NDArray[Any]) -> NDArray[np.float32]:
        """Return the logit of each pair of a row and a token."""
        places = paddle.to_tensor(rows * self.vocab_size + ids)
        return paddle.gather(self._logits.reshape([-1]), places).numpy()

    def put(self, rows: NDArray[Any], ids: NDArray[Any], values: NDArray[np.float32]) -> None:
        """Set the logit of each pair of a row and a token. No pair may come twice."""
        places, new = paddle.to_tensor(rows * self.vocab_size + ids), paddle.to_tensor(values)
        changed = paddle.scatter(self._logits.reshape([-1, 1]), places, new.reshape([-1, 1]))
        self._logits = changed.reshape(self._logits.shape)

    def mask(self, rows: Sequence[int], bitmasks: NDArray[np.uint8]) -> None:
        """Mask the tokens whose bit is 0. A row's bitmask has a byte for every eight tokens."""
        all_rows = np.full((self._logits.shape[0], bitmasks.shape[1]), 255, np.uint8)
        all_rows[rows] = bitmasks
        table = _mask_biases(paddle.get_device())
        biases = functional.embedding(paddle.to_tensor(all_rows).astype("int64"), table)
        biases = biases.reshape([len(all_rows), -1])
        with paddle.amp.auto_cast(False):
            self._logits = self._logits + paddle.slice(biases, [1], [0], [self.vocab_size])

    def row(self, row: int) -> NDArray[np.float32]:
        """Fetch a whole row."""
        return paddle.slice(self._logits, [0], [row], [row + 1]).numpy()[0]


@cache
def _mask_biases(device: str) -> Tensor:
    return paddle.to_tensor(MASK_BIASES)
