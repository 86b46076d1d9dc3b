"""A frozen table of which a few tokens' rows are trained."""

import itertools
from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.models.layers import TokenTable, unset
from erniekit.ops.kernels import dtype_of
from erniekit.ops.routes import rows_of


class TokenRows(TokenTable):
    """The rows are written into the table before each use, and get their gradient beside it.

    So there is neither a copy of the table nor a gradient of its size.
    """

    def __init__(self, base: TokenTable, ids: Sequence[int]) -> None:
        nn.Layer.__init__(self)
        self.weight, self.ids = base.weight, tuple(ids)
        size = [len(ids), base.weight.shape[1]]
        self.rows = self.create_parameter(size, unset(), dtype_of(base.weight))
        self.__dict__["_ids"] = paddle.to_tensor([ids], "int64")  # No buffer for ranks to send.
        neighbours = itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0])
        self._runs = [list(run) for _, run in neighbours]

    def forward(
        self, use: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, labels: Tensor | None = None
    ) -> Tensor:
        self.write_rows()
        result, is_lookup = use(inputs, self.weight), use is functional.embedding
        if not paddle.is_grad_enabled() or (labels is None and not is_lookup):
            return result
        with paddle.amp.auto_cast(False):
            rows = self.rows.astype("float32")
            if is_lookup:
                sloped = paddle.matmul(self._one_hot(inputs), rows)
            else:
                sloped = self._beside_scores(result.detach(), inputs.detach(), labels, rows)
            return result + (sloped - sloped.detach()).astype(result.dtype)

    @paddle.no_grad()
    def write_rows(self) -> None:
        for run in self._runs:
            place, first = run[0]
            own = rows_of(self.rows.detach(), place, len(run))
            rows_of(self.weight.detach(), first, len(run)).copy_(own, False)

    def _beside_scores(
        self, scores: Tensor, hidden: Tensor, labels: Tensor, rows: Tensor
    ) -> Tensor:
        """A score's slope by a token's logit is 1 if that is the label, less its probability."""
        hidden = hidden.astype("float32")
        logits = paddle.matmul(hidden, rows, transpose_y=True)
        of_labels = functional.embedding(labels, self.weight.detach()).astype("float32")
        normalisers = (hidden * of_labels).sum(1) - scores
        probabilities = (logits.detach() - normalisers.unsqueeze(1)).exp()
        return ((self._one_hot(labels) - probabilities) * logits).sum(1)

    def _one_hot(self, ids: Tensor) -> Tensor:
        return 1 - (ids.unsqueeze(1) != self._ids).astype("float32")
