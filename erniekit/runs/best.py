"""Which evaluated step is the best so far, and how long ago that was."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from erniekit.config import FinetuningArguments
from erniekit.config.values import metric_name
from erniekit.errors import ConfigError
from erniekit.messages import did_you_mean

_KEYS = ("metric_for_best_model", "load_best_model_at_end", "early_stopping_patience")


class Best:
    """Every run follows its loss. It keeps the best step's checkpoint only if a key asks for it."""

    def __init__(
        self, run: FinetuningArguments, figures: Mapping[str, bool], rows: list[str]
    ) -> None:
        """`figures` are those of an evaluation, each with whether lower is better.

        `rows` has a digest for each evaluation source.
        """
        self._rows = rows
        asking = [key for key in _KEYS if getattr(run, key)]
        self.is_kept, self.is_loaded = bool(asking), run.load_best_model_at_end
        self._patience = run.early_stopping_patience or math.inf
        self.metric = _figure(run.metric_for_best_model or "loss", figures)
        self._is_greater = run.greater_is_better
        if self._is_greater is None:
            self._is_greater = not figures[self.metric]
        if asking and not rows:
            raise ConfigError(
                f"{asking[0]} needs evaluations. Set eval_dataset_path or eval_split, and leave "
                "do_eval on."
            )
        strategy = run.evaluation_strategy
        if asking and not (strategy == "epoch" or (strategy == "steps" and run.eval_steps)):
            raise ConfigError(
                f"{asking[0]} needs evaluations during training, to choose from. Set eval_steps, "
                "or evaluation_strategy: epoch."
            )
        self.step: int | None = None
        self.value = math.nan
        #: Evaluations since the best.
        self.waited = 0

    @property
    def is_out_of_patience(self) -> bool:
        return self.waited >= self._patience

    def consider(self, step: int, result: Mapping[str, Any]) -> None:
        """Of equals, the earliest stays the best."""
        value = result.get(f"eval_{self.metric}", math.nan)
        if math.isfinite(value) and (self.step is None or self.is_better(value, self.value)):
            self.step, self.value, self.waited = step, value, 0
        else:
            self.waited += 1

    def is_better(self, value: float, other: float) -> bool:
        return value > other if self._is_greater else value < other

    def state(self) -> dict[str, Any] | None:
        own = {"step": self.step, "value": self.value, "waited": self.waited}
        return self._measure() | own | {"rows": self._rows} if self.step else None

    def restore(self, state: Mapping[str, Any]) -> bool:
        """Whether the state went by the same measure on the same rows, and so holds."""
        has_same_rows = state.get("rows", self._rows) == self._rows
        if is_same := has_same_rows and self._measure().items() <= state.items():
            self.step, self.value, self.waited = state["step"], state["value"], state["waited"]
        return is_same

    def _measure(self) -> dict[str, Any]:
        return {"metric": self.metric, "greater_is_better": self._is_greater}


def _figure(setting: str, figures: Collection[str]) -> str:
    bare = metric_name(setting)
    spellings = (bare, bare.removeprefix("eval_"), bare.lower().removeprefix("eval_"))
    if name := next((name for name in spellings if name in figures), None):
        return name
    raise ConfigError(
        f"metric_for_best_model: {setting!r} is not evaluated.{did_you_mean(bare, figures)} "
        f"Use {', '.join(figures)}, or add it to eval_metrics."
    )
