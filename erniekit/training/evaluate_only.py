"""Scoring a model on the evaluation data, without training."""

import contextlib
import gc
import math
from collections.abc import Iterator
from pathlib import Path

from erniekit import hub
from erniekit.checkpoint import provenance
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.checkpoint.provenance import locate
from erniekit.checkpoint.resolve import ResolvedModel, plan_version_of
from erniekit.checkpoint.run_dir import RunDir
from erniekit.checkpoint.tuned_model import check_base, load_merged, tuned_files
from erniekit.config.runtime import Runtime, on_device
from erniekit.config.validators import QUANTISED
from erniekit.device import import_paddle
from erniekit.device_memory import of_a_whole_model
from erniekit.distributed import ParallelDims
from erniekit.errors import ConfigError, NotFinite
from erniekit.evaluation.evaluator import Evaluator, describe
from erniekit.evaluation.scoring import Scoring
from erniekit.evaluation.verdict import aligned, tables_in
from erniekit.losses.base import build_loss
from erniekit.models.model import Model
from erniekit.training.data_setup import check_fit, data_notes, open_loaders
from erniekit.training.events import EventEmitter, RunResult


def evaluate_only(target: ResolvedModel, voice: EventEmitter) -> RunResult:
    """Its one `evaluation` event and its metrics also say, as `model`, what was scored."""
    scored, config, run = target.model, target.config, target.config.finetuning
    if not config.data.has_eval_data:
        raise ConfigError("There is no evaluation data. Set eval_dataset_path or eval_split.")
    scoring = Scoring.of_run(run)
    with (
        on_device(run.device, ParallelDims.from_env()),
        of_a_whole_model(import_paddle().get_device(), "max_seq_len or batch_size"),
    ):
        # `output_dir` may be local to the first node, and all ranks must score the same model.
        if len(set(ParallelDims.from_env().all_gather(str(scored)))) > 1:
            raise ConfigError(
                f"Not every node has {scored}. Copy it there, or evaluate on one node."
            )
        [stream], files = open_loaders(config, "eval"), ModelFiles(scored.base)
        stream.plan = stream.plan.in_version(plan_version_of(target))
        tuned = tuned_files(files, scored.adapter, stream.dataset.processor.tokenizer.rows_needed)
        size = tuned.shape.vocab_size
        for warning in data_notes([stream.dataset]) + check_fit(tuned, [stream.dataset]):
            voice.warn(warning)
        runtime, loss = (
            Runtime.of(run, import_paddle().get_device(), ParallelDims.from_env()),
            build_loss(run, ParallelDims.from_env()),
        )
        evaluation = Evaluator(stream, loss, scoring, runtime, run)
        if evaluation.choices:
            voice.note(f"Chosen by default: {evaluation.choices}")
        voice.note("Loading the weights ...")
        for caveat in _caveats(target, loss.needs_reference):
            voice.warn(caveat)
        if loss.needs_reference:  # One model is in memory at a time.
            evaluation.add_references(_reference(target, files, runtime, size))
            gc.collect()
        result, _, warnings = evaluation.run(load_merged(files, scored.adapter, runtime, size))
    if "answers_not_finite" in result or not math.isfinite(result["eval_loss"]):
        raise NotFinite
    for warning in warnings:
        voice.warn(warning)
    metrics = {"model": str(scored), **result}
    lines = [f"Model: {scored}", f"Evaluation loss: {describe(result)}"]
    voice.tell("evaluation", "\n".join([*lines, *map(aligned, tables_in(result))]), metrics=metrics)
    return RunResult(folder=RunDir(run.output_dir).path, steps=0, metrics=metrics)


def _caveats(target: ResolvedModel, needs_reference: bool) -> Iterator[str]:
    base, adapter = target.model
    if (
        target.trained_in in QUANTISED
        and target.config.finetuning.compute_type != target.trained_in
    ):
        yield (
            "This scores the adapter on the unrounded base, as an export has it. For the run's own "
            f"weights, add compute_type={target.trained_in}."
        )
    if adapter or not needs_reference:
        return
    if not target.origin:
        yield (
            "The model is its own reference here, so all rewards are 0. If it was tuned, add "
            "model_name_or_path= with the model that it was tuned from."
        )
    elif provenance.recorded_start(Path(base).expanduser()) and not target.start:
        yield (
            f"This model's run went on from an adapter, which was its reference. Unless "
            f"{target.origin} has that merged in, add it as adapter_name_or_path=."
        )


def _reference(
    target: ResolvedModel, files: ModelFiles, runtime: Runtime, vocab_size: int
) -> Model:
    """The model that the target was tuned from."""
    base, tuned = target.model
    if tuned:
        return load_merged(files, _start_of(tuned, target.start), runtime, vocab_size)
    if not target.origin:
        return load_merged(files, None, runtime)
    initial, adapter = locate(target.origin)
    check_base(Path(base), files := ModelFiles(initial))
    adapter = hub.adapter_folder(target.start) if target.start else adapter
    return load_merged(files, adapter, runtime, vocab_size)


def _start_of(tuned: Path, given: str | None) -> Path | None:
    """The adapter that a run went on from. `given` says where that is now."""
    if not (recorded := provenance.recorded_start(tuned)):
        return hub.adapter_folder(given) if given else None
    name = given or recorded["name"]
    with contextlib.suppress(ConfigError):
        folder = hub.adapter_folder(name)
        if folder == tuned or provenance.is_same_start(recorded, provenance.start_of(name, folder)):
            return folder
    raise ConfigError(
        f"The reference of {tuned} is the adapter that it went on from, and {name} is gone or "
        "holds another. Say where it is now, with adapter_name_or_path=FOLDER."
    )
