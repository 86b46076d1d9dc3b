"""Which of a model's weights are trained. A checkpoint records this, and an adapter implies it."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from erniekit.config import ModelArguments
from erniekit.errors import ConfigError
from erniekit.models.layers import Embedding, place, unset
from erniekit.models.lora import LoRA, add_adapters
from erniekit.models.model import Model
from erniekit.ops.fused import dtype_of
from erniekit.ops.quantization import rows_of

# WAS-MODULE-DOC A frozen table of which a few tokens' rows are trained.


class TrainableTokens(Embedding):
    """The rows are written into the table before each use, and get their gradient beside it.

    So there is neither a copy of the table nor a gradient of its size.
    """

    def __init__(self, base: Embedding, ids: Sequence[int]) -> None:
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


# WAS-MODULE-DOC Which of a model's weights learn. A checkpoint records this, and an adapter
# implies it.


class EmbeddingSpec(NamedTuple):
    """Of the embeddings and the head, which tuning may make other than the base's."""

    vocab_size: int
    tie_word_embeddings: bool

    @classmethod
    def of(cls, shape: Any) -> "EmbeddingSpec":
        return cls(shape.vocab_size, shape.tie_word_embeddings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainableSpec:
    tables: EmbeddingSpec
    #: By the layer's path. None under full tuning.
    adapters: Mapping[str, LoRA] | None
    #: The paths of the base's parameters that are trained.
    whole: frozenset[str] = frozenset()
    #: By the path of a frozen table, the tokens whose rows are trained.
    rows: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    drops_corrections: bool = False

    @classmethod
    def chosen(
        cls, model: Model, settings: ModelArguments, start: "TrainableSpec | None"
    ) -> "TrainableSpec":
        """For an empty model, which this freezes as far as the settings ask."""
        parameters, trainable = dict(model.named_parameters()), model.trained_parameters().keys()
        saved = model.parameters_in(settings.modules_to_save, "modules_to_save") & trainable
        model.freeze(settings.freeze_config)
        for path in model.parameters_in(settings.freeze_modules, "freeze_modules") - saved:
            parameters[path].stop_gradient = True
        own = cls(tables=EmbeddingSpec.of(model.shape), adapters=None, whole=frozenset(saved))
        if lora := LoRA.of(settings):
            own = own._with_adapters(model, lora, start or own)
        else:
            own = dataclasses.replace(own, whole=own.whole.union(model.trained_parameters()))
        if not (own.adapters if lora else own.whole):
            raise ConfigError(
                f"No layer is left to {'adapt' if lora else 'train'}. Name less in freeze_modules"
                + " and modules_to_save, or set fine_tuning: Full" * bool(lora)
                + "."
            )
        drops = bool(model.zeroed or (start and start.drops_corrections))
        return dataclasses.replace(own, drops_corrections=drops)

    def _with_adapters(self, model: Model, lora: LoRA, start: "TrainableSpec") -> "TrainableSpec":
        whole, layers = self.whole | start.whole, dict(model.named_sublayers())
        adapters = {
            path: dataclasses.replace(own, dropout=lora.dropout, plus_scale=lora.plus_scale)
            for path, own in (start.adapters or {}).items()
        }
        for path in adapters:
            if layers[path].weight.stop_gradient or f"{path}.weight" in self.whole:
                raise ConfigError(
                    f"The adapter to go on from adapts {path}, and all of an adapter is trained. "
                    "Take that layer out of freeze_config, freeze_modules and modules_to_save."
                )
        new = () if adapters else model.lora_targets(lora.targets)
        adapters |= {path: lora for path in new if f"{path}.weight" not in whole}
        rows = {path: ids for path, ids in start.rows.items() if f"{path}.weight" not in whole}
        return dataclasses.replace(self, adapters=adapters, whole=whole, rows=rows)

    def with_rows(self, tables: Collection[str], ids: Collection[int]) -> "TrainableSpec":
        """Tables that are trained whole need none."""
        frozen = [path for path in tables if ids and f"{path}.weight" not in self.whole]
        rows = {path: tuple(sorted({*self.rows.get(path, ()), *ids})) for path in frozen}
        return dataclasses.replace(self, rows={**self.rows, **rows})

    def apply(self, model: Model) -> None:
        """To an empty model with these tables. New adapters draw their first values."""
        if self.drops_corrections:
            model.drop_corrections()
        for path, parameter in model.named_parameters():
            parameter.stop_gradient = path not in self.whole
        add_adapters(model, self.adapters or {})
        for path, ids in self.rows.items():
            place(model, path, TrainableTokens(attrgetter(path)(model), ids))
        model.eval()

    def state(self) -> dict[str, Any]:
        adapters = {
            path: [lora.rank, lora.alpha, lora.rank_stabilised]
            for path, lora in (self.adapters or {}).items()
        }
        own = {
            "tables": self.tables._asdict(),
            "adapters": adapters or None,
            "whole": sorted(self.whole),
        }
        return own | {"rows": dict(self.rows), "drops_corrections": self.drops_corrections}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "TrainableSpec":
        return cls(
            tables=EmbeddingSpec(**state["tables"]),
            adapters=state["adapters"]
            and {
                path: LoRA(rank=rank, alpha=alpha, rank_stabilised=is_stabilised)
                for path, (rank, alpha, is_stabilised) in state["adapters"].items()
            },
            whole=frozenset(state["whole"]),
            rows={path: tuple(ids) for path, ids in state["rows"].items()},
            drops_corrections=state["drops_corrections"],
        )
