"""The `evaluate` command: a model's loss and metrics on the evaluation data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from erniekit.device import import_paddle
from erniekit.distributed import ParallelDims
from erniekit.inference.targets import PathLike, Target
from erniekit.training.events import Callback, Event, EventEmitter
from erniekit.utils.process import CRASH_SIGNALS, preserve_signal_handlers


@dataclass(frozen=True, kw_only=True)
class EvalReport:
    """A model's scores. `metrics` has `eval_loss`, the answers' metrics, and the `model` scored."""

    metrics: dict[str, Any]
    warnings: list[str]


def evaluate(
    target: PathLike | Target | None = None,
    *,
    config: PathLike | None = None,
    allow_code: bool = False,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> EvalReport:
    """Score a model on the evaluation data, as `erniekit eval` does.

    Args:
        target: A run's folder, a checkpoint, an adapter, a model's folder or hub name, or a YAML
            config, which means its run's result, or else its base model.
        config: A YAML file with the settings for `target`. Alone, it is the target.
        allow_code: Run the reader and the metrics that a run's folder names.
        callbacks: Each is called with every Event, on rank 0.
        settings: YAML keys, which win over the file's.
    """
    if not isinstance(target, Target):
        target = Target.from_path(
            target, settings, config, allow_code=allow_code, reads_its_data=True
        )
    target.resolved.stored_code.check_not_needed()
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

    with inherited_job_hidden(target.resolved.config.finetuning):
        result = evaluate_only(target.resolved, EventEmitter(on_event))
    return EvalReport(metrics=result.metrics, warnings=warnings)
