"""Scoring a model on the evaluation data, without training."""

from pathlib import Path

from erniekit import distributed
from erniekit.device import import_paddle
from erniekit.errors import ConfigError
from erniekit.evaluation.evaluation import Evaluation, describe
from erniekit.losses.loss import loss_of
from erniekit.memory import exhaustion
from erniekit.metrics.scoring import Scoring
from erniekit.metrics.tables import aligned, tables_in
from erniekit.models.lora import adapters_of, switched_off
from erniekit.models.model import Model
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.locating import locate
from erniekit.models.store.tuned import check_base, load_merged, load_tuned
from erniekit.runs.folder import RunFolder
from erniekit.runs.targets import Target
from erniekit.runtime import Runtime, on_device
from erniekit.training.events import RunResult, Voice
from erniekit.training.opening import check_fit, data_notes, open_streams


def evaluate_only(target: Target, voice: Voice) -> RunResult:
    """Its one `evaluation` event and its metrics also say, as `model`, what was scored."""
    scored, config, run = target.model, target.config, target.config.finetuning
    if not config.data.has_eval_data:
        raise ConfigError("There is no evaluation data. Set eval_dataset_path or eval_split.")
    scoring = Scoring.of_run(run)
    with on_device(run.device), exhaustion.explained(import_paddle().get_device()):
        # `output_dir` may be local to the first node, and all ranks must score the same model.
        if len(set(distributed.exchange(str(scored)))) > 1:
            raise ConfigError(
                f"Not every node has {scored}. Copy it there, or evaluate on one node."
            )
        [stream], files = open_streams(config, "eval"), ModelFiles(scored.base)
        for warning in data_notes([stream.dataset]) + check_fit(files, [stream.dataset]):
            voice.warn(warning)
        runtime, loss = Runtime.of(run, import_paddle().get_device()), loss_of(run)
        evaluation = Evaluation(stream, loss, scoring, runtime, run)
        voice.note("Loading the weights ...")
        if loss.needs_reference and not (scored.adapter or target.origin):
            voice.warn(
                "The model is its own reference here, so all rewards are 0. If it was tuned, add "
                "model_name_or_path= with the model that it was tuned from."
            )
        if loss.needs_reference:
            model = _after_its_references(evaluation, target, files, runtime)
        else:
            model = load_merged(files, scored.adapter, runtime)
        result, _, warnings = evaluation.run(model)
    for warning in warnings:
        voice.warn(warning)
    metrics = {"model": str(scored), **result}
    lines = [f"Model: {scored}", f"Evaluation loss: {describe(result)}"]
    voice.tell("evaluation", "\n".join([*lines, *map(aligned, tables_in(result))]), metrics=metrics)
    return RunResult(folder=RunFolder(run.output_dir).path, steps=0, metrics=metrics)


def _after_its_references(
    evaluation: Evaluation, target: Target, files: ModelFiles, runtime: Runtime
) -> Model:
    """One model is in memory at a time. An adapter that is switched off is its own reference."""
    base, tuned = target.model
    if tuned is None and target.origin:
        initial = locate(target.origin)
        check_base(Path(base), initial_files := ModelFiles(initial.base))
        evaluation.add_references(load_merged(initial_files, initial.adapter, runtime))
        return load_merged(files, None, runtime)
    model = load_tuned(files, tuned, runtime)
    if tuned and not adapters_of(model):  # A checkpoint of full tuning.
        del model
        evaluation.add_references(load_tuned(files, None, runtime))
        return load_tuned(files, tuned, runtime)
    with switched_off(model):
        evaluation.add_references(model)
    return model
