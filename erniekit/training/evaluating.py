"""Scoring a config's result, or else its base model, without training."""

from typing import Any

from erniekit import distributed
from erniekit.config import Config
from erniekit.device import import_paddle
from erniekit.errors import ConfigError
from erniekit.evaluation.by_source import Evaluation, describe
from erniekit.losses.loss import loss_of
from erniekit.memory import exhaustion
from erniekit.models.lora import switched_off
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.locating import Located, locate
from erniekit.models.store.tuned import check_base, load_merged, load_tuned
from erniekit.runs.folder import RunFolder
from erniekit.runtime import Runtime, on_device
from erniekit.training.events import RunResult, Voice
from erniekit.training.opening import check_fit, data_notes, open_streams


def evaluate_only(config: Config, voice: Voice) -> RunResult:
    """Its one `evaluation` event and its metrics also say, as `model`, what was scored."""
    run, base = config.finetuning, config.model.base
    if not config.data.has_eval_data:
        raise ConfigError("There is no evaluation data. Set eval_dataset_path or eval_split.")
    folder = RunFolder(run.output_dir)
    with on_device(run.device), exhaustion.explained(import_paddle().get_device()):
        # `output_dir` may be local to the first node, and all ranks must score the same model.
        scored = folder.result_or_base(base)
        if len(set(distributed.exchange(str(scored)))) > 1:
            raise ConfigError(
                f"Not every node has {scored}. Copy it there, or evaluate on one node."
            )
        [stream], files = open_streams(config, "eval"), ModelFiles(scored.base)
        for warning in data_notes([stream.dataset]) + check_fit(files, [stream.dataset]):
            voice.warn(warning)
        runtime, loss = Runtime.of(run, import_paddle().get_device()), loss_of(run)
        evaluation = Evaluation(stream, loss, runtime, run.max_evaluate_steps)
        if not loss.needs_reference:
            result = evaluation.run(load_merged(files, scored.adapter, runtime))
        elif folder.result == folder.adapter:
            result = _beside_its_base(evaluation, files, scored, runtime)
        else:
            initial = locate(base)
            initial_files = ModelFiles(initial.base) if folder.result else files
            if folder.result:
                check_base(folder.result, initial_files)
            evaluation.add_references(load_merged(initial_files, initial.adapter, runtime))
            result = evaluation.run(load_merged(files, scored.adapter, runtime))
    metrics = {"model": str(scored), **result}
    voice.tell(
        "evaluation", f"Model: {scored}\nEvaluation loss: {describe(result)}", metrics=metrics
    )
    return RunResult(folder=folder.path, steps=0, metrics=metrics)


def _beside_its_base(
    evaluation: Evaluation, files: ModelFiles, scored: Located, runtime: Runtime
) -> dict[str, Any]:
    """An adapter that is switched off is its own reference, so one model is loaded."""
    model = load_tuned(files, scored.adapter, runtime)
    with switched_off(model):
        evaluation.add_references(model)
    return evaluation.run(model)
