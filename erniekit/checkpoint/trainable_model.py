"""Prepare the model that a run tunes: its base, an initial adapter, and what is trained."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from erniekit import hub
from erniekit.checkpoint import provenance
from erniekit.checkpoint.loading import WeightLoader, empty_model
from erniekit.checkpoint.model_files import ModelFiles, with_tables
from erniekit.checkpoint.provenance import lasting
from erniekit.checkpoint.tuned_model import check_base, read_saved
from erniekit.checkpoint.tuned_weights import give_values
from erniekit.config import ModelArguments
from erniekit.config.runtime import Runtime
from erniekit.data.tokenization.tokenizer import Tokenizer
from erniekit.errors import ConfigError
from erniekit.models.moe import Router
from erniekit.models.trainable import EmbeddingSpec, TrainableSpec
from erniekit.utils.text import some_of

# WAS-MODULE-DOC Tokens that a base model has never learned to write.


#: Rows are twins within this share of the usual distance from the rows' mean. SmolLM2's end of turn
#: is at 0.02 in the base model, and at 0.16 to 0.2 in the instruction-tuned ones.
_NEAR = 0.1
_ROWS_AT_ONCE = 4096


def without_a_row_of_their_own(head: NDArray[Any], ids: Sequence[int]) -> list[int]:
    """Pre-training pushes the rows of all unseen tokens the same way, until they are twins.

    While the head is frozen, no state can then make one much likelier than the others.
    """
    centre = head[:: max(1, len(head) // _ROWS_AT_ONCE)].astype(np.float32).mean(0)
    own = head[list(ids)].astype(np.float32) - centre
    nearest, squares = np.full(len(ids), np.inf), []
    for start in range(0, len(head), _ROWS_AT_ONCE):
        rows = head[start : start + _ROWS_AT_ONCE].astype(np.float32) - centre
        squares.append(np.square(rows).sum(1))
        gaps = squares[-1] - 2 * own @ rows.T + np.square(own).sum(1, keepdims=True)
        gaps[np.equal.outer(ids, start + np.arange(len(rows)))] = np.inf
        nearest = np.minimum(nearest, gaps.min(1))
    limit = _NEAR**2 * np.median(np.concatenate(squares))
    return [token for token, gap in zip(ids, nearest) if gap < limit]


# WAS-MODULE-DOC The model that a run tunes: its base, the adapter that it goes on from, and what
# learns.


class TrainableModel:
    """Making one fetches none of the base's weights. `model` is empty until it is loaded."""

    def __init__(
        self, base: ModelFiles, settings: ModelArguments, tokenizer: Tokenizer, runtime: Runtime
    ) -> None:
        self._base, self._start_name, self._tokenizer = base, settings.adapter, tokenizer
        self.start = None
        if settings.adapter:
            self.start = read_saved(hub.adapter_folder(settings.adapter), base)
            if self.start.tuning.adapters is None:
                raise ConfigError(
                    f"adapter_name_or_path: {self.start.folder} is of full tuning. Make it a model "
                    "with `erniekit export`, and name that in model_name_or_path."
                )
        new_ids = [tokenizer.added_tokens[text].id for text in tokenizer.new_tokens]
        size, is_tied = self.start.tuning.tables if self.start else EmbeddingSpec.of(base.shape)
        self.files = with_tables(base, EmbeddingSpec(max(size, tokenizer.rows_needed), is_tied))
        self.model = empty_model(self.files, runtime)
        self.tuning = TrainableSpec.chosen(self.model, settings, self.start and self.start.tuning)
        trainable = self.model.trained_parameters()
        self._free_tables = [path for path in self.model.tables() if f"{path}.weight" in trainable]
        if new_ids and self._free_tables != self.model.tables():
            raise ConfigError(
                "new_special_tokens need their embeddings and the head trained, and freeze_modules "
                "or freeze_config freezes those. Change one of the two."
            )
        self._add_rows(new_ids)

    @property
    def trains_routers(self) -> bool:
        routers = (path for path, own in self.model.named_sublayers() if isinstance(own, Router))
        return any(f"{path}.weight" in self.tuning.whole for path in routers)

    @cached_property
    def start_record(self) -> dict[str, str] | None:
        if not (self.start and self._start_name):
            return None
        return provenance.start_of(lasting(self._start_name), self.start.folder)

    def check_start(self) -> None:
        if self.start:
            check_base(self.start.folder, self._base)

    def teach(self, ids: Collection[int]) -> str | None:
        """Train the rows of those among these tokens that the frozen head cannot tell apart.

        Returns what to say of that.
        """
        head = self.model.tables()[-1]
        ids = sorted({*ids} - {*self.tuning.rows.get(head, ())})
        if not ids or f"{head}.weight" in self.tuning.whole:
            return None
        WeightLoader(
            self.files, self.model
        )  # Files that do not fit are refused before they are read.
        ids = without_a_row_of_their_own(self.files.stored[f"{head}.weight"].upright(), ids)
        if not ids:
            return None
        tokens = some_of(self._tokenizer.decode([token]) for token in ids)
        if head not in self._free_tables:
            return (
                f"Warning: the base has never learned {tokens}, and cannot while its head is "
                "frozen. It may never stop. Add modules_to_save=lm_head."
            )
        self._add_rows(ids)
        return f"The base has never learned {tokens}. Their own rows of the tables are trained too."

    def keep_rows(self, checkpoint: Mapping[str, Any]) -> None:
        """A resumed run trains the rows that it began with."""
        if "tuning" in checkpoint:
            then = TrainableSpec.from_state(checkpoint["tuning"])
            self.tuning = dataclasses.replace(self.tuning, rows=then.rows, whole=then.whole)

    def adapted(self, seed: int) -> WeightLoader:
        """Gives the model what it trains beside the base. The loader has the rest."""
        loader = WeightLoader(self.files, self.model)
        paddle.seed(seed)
        self.tuning.apply(self.model)
        loader.skip(give_values(self.model, self.files, self.start))
        return loader

    def _add_rows(self, ids: Collection[int]) -> None:
        is_untied = self._base.shape.tie_word_embeddings > self.files.shape.tie_word_embeddings
        if ids and is_untied:  # `peft` would tie their rows again.
            whole = self.tuning.whole | {f"{path}.weight" for path in self._free_tables}
            self.tuning = dataclasses.replace(self.tuning, whole=whole, rows={})
        self.tuning = self.tuning.with_rows(self._free_tables, ids)
