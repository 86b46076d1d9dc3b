"""Which of a model's weights learn. A checkpoint records this, and an adapter implies it."""

import dataclasses
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from erniekit.config import ModelArguments
from erniekit.errors import ConfigError
from erniekit.models.layers import place
from erniekit.models.lora import LoRA, add_adapters
from erniekit.models.model import Model
from erniekit.models.token_rows import TokenRows


class Tables(NamedTuple):
    """Of the embeddings and the head, which tuning may make other than the base's."""

    vocab_size: int
    tie_word_embeddings: bool

    @classmethod
    def of(cls, shape: Any) -> "Tables":
        return cls(shape.vocab_size, shape.tie_word_embeddings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    tables: Tables
    #: By the layer's path. None under full tuning.
    adapters: Mapping[str, LoRA] | None
    #: The paths of the base's parameters that are trained.
    whole: frozenset[str] = frozenset()
    #: By the path of a frozen table, the tokens whose rows are trained.
    rows: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    drops_corrections: bool = False

    @classmethod
    def chosen(cls, model: Model, settings: ModelArguments, start: "Tuning | None") -> "Tuning":
        """For an empty model, which this freezes as far as the settings ask."""
        parameters, trainable = dict(model.named_parameters()), model.trained_parameters().keys()
        saved = model.parameters_in(settings.modules_to_save, "modules_to_save") & trainable
        model.freeze(settings.freeze_config)
        for path in model.parameters_in(settings.freeze_modules, "freeze_modules") - saved:
            parameters[path].stop_gradient = True
        own = cls(tables=Tables.of(model.shape), adapters=None, whole=frozenset(saved))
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

    def _with_adapters(self, model: Model, lora: LoRA, start: "Tuning") -> "Tuning":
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

    def with_rows(self, tables: Collection[str], ids: Collection[int]) -> "Tuning":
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
            place(model, path, TokenRows(attrgetter(path)(model), ids))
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
    def from_state(cls, state: Mapping[str, Any]) -> "Tuning":
        return cls(
            tables=Tables(**state["tables"]),
            adapters=state["adapters"]
            and {
                path: LoRA(rank=rank, alpha=alpha, rank_stabilised=is_stabilised)
                for path, (rank, alpha, is_stabilised) in state["adapters"].items()
            },
            whole=frozenset(state["whole"]),
            rows={path: tuple(ids) for path, ids in state["rows"].items()},
            drops_corrections=state["drops_corrections"],
        )
