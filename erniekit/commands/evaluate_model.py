"""The `evaluate` command, and how it and `export` find the model that their arguments name."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erniekit.checkpoint.resolve import Overrides, ResolvedModel, resolve_model
from erniekit.device import import_paddle
from erniekit.distributed import ParallelDims
from erniekit.training.events import Callback, Event, EventEmitter
from erniekit.utils.process import CRASH_SIGNALS, preserve_signal_handlers


@dataclass(frozen=True, kw_only=True)
class EvalReport:
    """A model's scores. `metrics` has `eval_loss`, the answers' metrics, and the `model` scored."""

    metrics: dict[str, Any]
    warnings: list[str]


def evaluate(
    model: str | Path | None = None,
    *overrides: str,
    config: str | Path | None = None,
    allow_code: bool = False,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> EvalReport:
    """Score a model on the evaluation data, as `erniekit eval` does.

    Args:
        model: A run's folder, a checkpoint, an adapter, or a model's folder or hub name.
        overrides, settings: YAML settings, as `key=value` strings or as keywords.
        config: A YAML file. Without `model`, it names its run's result, or else its base model.
        allow_code: Run the reader and the metrics that a run's folder names.
        callbacks: Each is called with every Event, on rank 0.
    """
    all_overrides: Overrides = [*overrides, *settings.items()]
    target = resolve_target(model, config, all_overrides, allow_code, reads_its_data=True)
    target.stored_code.check_not_needed()
    with preserve_signal_handlers(CRASH_SIGNALS):
        import_paddle()

    from erniekit.training.evaluate_only import evaluate_only
    from erniekit.training.parallel.launcher import inherited_job_hidden

    warnings = []

    def on_event(event: Event) -> None:
        if event.kind == "warning":
            warnings.append(event.text)
        if ParallelDims.from_env().rank == 0:
            for callback in callbacks:
                callback(event)

    with inherited_job_hidden(target.config.finetuning):
        result = evaluate_only(target, EventEmitter(on_event))
    return EvalReport(metrics=result.metrics, warnings=warnings)


def resolve_target(
    model: str | Path | None,
    config: str | Path | None,
    overrides: Overrides,
    allow_code: bool,
    *,
    reads_its_data: bool = False,
) -> ResolvedModel:
    """Find the weights and the settings that a command's `model` and `config` arguments name."""
    name, file = (os.fspath(path) if path else None for path in (model, config))
    return resolve_model(
        name, file, overrides, reads_its_data=reads_its_data, allows_code=allow_code
    )
