"""Build a `Trainer` from a config on one rank. Each decision is made here once, and handed down."""

import contextlib
import dataclasses
import shlex
from collections.abc import Mapping
from typing import Any

import paddle

from erniekit import hub
from erniekit.checkpoint import provenance
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.checkpoint.output_files import input_files
from erniekit.checkpoint.run_dir import RunDir
from erniekit.checkpoint.trainable_model import TrainableModel
from erniekit.config import Config, FinetuningArguments
from erniekit.config.config import default_settings
from erniekit.config.runtime import Runtime, has_bfloat16, on_device
from erniekit.data.batching.loader import BatchLoader
from erniekit.data.batching.step_counter import StepCounter
from erniekit.device_memory import explain_out_of_memory
from erniekit.diagnostics.memory_budget import DeviceSpec, MemoryBudget
from erniekit.distributed import ParallelDims
from erniekit.errors import ConfigError
from erniekit.evaluation.evaluator import Evaluator
from erniekit.evaluation.examples import class_warnings
from erniekit.evaluation.scoring import Scoring
from erniekit.losses.base import Loss, build_loss
from erniekit.losses.moe_aux import build_aux_loss
from erniekit.models.lora import adapters_of
from erniekit.training import defaults, run_dir_writer
from erniekit.training.checkpoint_manager import CheckpointManager
from erniekit.training.data_setup import check_fit, data_notes, open_loaders, trained_specials
from erniekit.training.events import EventEmitter, RunResult, StopRequest
from erniekit.training.grad_clipping import GradClipAndScaler
from erniekit.training.metrics_logger import MetricsLogger
from erniekit.training.optimizer import AdamW, Schedule
from erniekit.training.parallel.data_parallel import DataParallel, ShardingGroups, Stage1, Stage2
from erniekit.training.parallel.stage3 import Stage3
from erniekit.training.resume import ResumeManager, RunIdentity, base_commit
from erniekit.training.trackers import check_installed
from erniekit.training.trainer import (
    BestMetricTracker,
    Interval,
    Stepper,
    Trainer,
    TrainingEvaluator,
)
from erniekit.utils.text import counted, some_of

# WAS-MODULE-DOC From an empty model to one that is ready to train, under the runtime's sharding.


#: By `Runtime.stage`.
_SHARDINGS: tuple[type[DataParallel], ...] = (DataParallel, Stage1, Stage2, Stage3)


def load_for_training(
    subject: TrainableModel, run: FinetuningArguments, runtime: Runtime, schedule: Schedule
) -> DataParallel:
    """Every rank calls this."""
    model, loader, ranks = (
        subject.model,
        subject.adapted(run.seed),
        ParallelDims.from_env().world_size,
    )
    # One seed gives other numbers on another model of card.
    for adapter in adapters_of(model).values() if ranks > 1 else ():
        for matrix in (adapter.lora_A, adapter.lora_B):
            paddle.distributed.broadcast(matrix, 0)
    if runtime.device == "cpu":
        loader.keep_narrow(runtime.compute_dtype)
    loader.quantise(runtime.quantisation)
    groups = ShardingGroups.join(runtime.sharding_group(ranks))
    gate = GradClipAndScaler(run.max_grad_norm, runtime, groups)
    adamw = AdamW(model, run, runtime, schedule, gate)
    return _SHARDINGS[runtime.stage(ranks)](model, loader, adamw, runtime, groups)


# WAS-MODULE-DOC One rank's way from a config to a result: each decision is made here, once, and
# handed down.


def run_here(config: Config, voice: EventEmitter, stop: StopRequest) -> RunResult:
    folder = RunDir(config.finetuning.output_dir)
    # Only rank 0 reads and writes the folder, which may be local to its node.
    claiming = (
        run_dir_writer.lock_run_dir(folder)
        if ParallelDims.from_env().rank == 0
        else contextlib.nullcontext()
    )
    with on_device(config.finetuning.device, ParallelDims.from_env()), claiming as claim:
        model, replaces = config.model, config.finetuning.overwrite_output_dir
        commit = ParallelDims.from_env().from_first_rank(
            lambda: base_commit(folder, model.base, model.adapter, replaces=replaces)
        )
        with hub.pinned_commit(model.base, commit):
            _Session(config, folder, claim, voice, stop).complete()
        metrics = ParallelDims.from_env().from_first_rank(folder.metrics.latest)
    return RunResult(folder=folder.path, steps=metrics.pop("step", 0), metrics=metrics)


class _Session:
    """The quick checks come first, and the weights last."""

    def __init__(
        self,
        config: Config,
        folder: RunDir,
        claim: run_dir_writer.RunDirLock | None,
        voice: EventEmitter,
        stop: StopRequest,
    ) -> None:
        """`config` is as the user gave it. What is chosen for it goes around as a `Resolved`."""
        self._config, self._run, self._base = config, config.finetuning, config.model.base
        self._folder, self._voice, self._stop = folder, voice, stop
        self._chosen_earlier = ParallelDims.from_env().from_first_rank(
            lambda: defaults.chosen_earlier(folder)
        )
        self._kept = defaults.still_unset(config, self._chosen_earlier)
        settings = config.flat() | self._kept
        self._home = ResumeManager(
            folder, claim, voice, model=config.model, run=self._run, settings=settings
        )
        if claim:
            claim.check_inputs(input_files(config.data))
        self._loss, self._is_lora = (
            build_loss(self._run, ParallelDims.from_env()),
            config.model.fine_tuning == "LoRA",
        )
        self._evaluates = config.data.has_eval_data and self._run.do_eval

    def complete(self) -> None:
        if self._home.is_finished:
            selects = self._run.load_best_model_at_end or self._run.early_stopping_patience
            splits = ("train", "eval") if selects else ("train",)
            stream, *held_out = open_loaders(self._config.with_settings(self._kept), *splits)
            scores = self._loss.scores_digest(stream.dataset)
            return self._home.confirm_finished(stream, held_out, scores)
        ParallelDims.from_env().from_first_rank(lambda: check_installed(self._run.report_to))
        self._note_settings()
        scoring = Scoring.of_run(self._run)
        if scoring.metrics and not self._config.data.has_eval_data:
            self._voice.warn(
                "Warning: eval_metrics has no rows to score. Set eval_dataset_path or eval_split."
            )
        training, *held_out = self._open_streams()
        files = ModelFiles(self._base)
        runtime = self._resolve_runtime()
        tokenizer, hidden_size = training.dataset.processor.tokenizer, files.shape.hidden_size
        resolved = defaults.resolve(self._config, training, hidden_size, self._kept)
        subject = TrainableModel(files, resolved.config.model, tokenizer, runtime)
        for warning in check_fit(subject.files, (one.dataset for one in (training, *held_out))):
            self._voice.warn(warning)
        origin = _origin_of(resolved, files, subject, self._loss)
        resumed = self._home.resume(origin, resolved.stream)
        if self._chosen_earlier and not (resumed or self._home.is_made_longer):
            # The folder's run is replaced, so its defaults do not hold.
            self._chosen_earlier = {}
            resolved = defaults.resolve(self._config, training, hidden_size, {})
            subject = TrainableModel(files, resolved.config.model, tokenizer, runtime)
            origin = _origin_of(resolved, files, subject, self._loss)
        if not (resumed or self._home.is_made_longer):  # A run that has begun ends as it began.
            self._check_nothing_is_ignored(files)
        if (begun := self._as_begun(runtime, resumed)) != runtime:
            runtime, subject = begun, TrainableModel(files, resolved.config.model, tokenizer, begun)
        if idle := ", ".join(runtime.idle_keys):
            self._voice.note(
                f"This CPU computes in {runtime.compute_dtype}, unsharded, so these do not apply: "
                f"{idle}."
            )
        evaluation = None
        for stream in held_out:
            # A resumed run holds out the rows that it began with.
            stream.plan = stream.plan.in_version(resolved.stream.plan.version)
            evaluation = Evaluator(
                stream, self._loss, scoring, runtime, self._run, resolved.stream.dataset
            )
        best = self._best(evaluation.scoring if evaluation else scoring, held_out)
        budget = self._budget(subject, resolved.stream, runtime)
        self._settle(subject, resumed, resolved.stream)
        with explain_out_of_memory(runtime.device, budget.after_running_out):
            self._train(subject, runtime, origin, resumed, resolved, held_out, evaluation, best)

    def _note_settings(self) -> None:
        config, ranks = self._config, ParallelDims.from_env().world_size
        self._voice.note(
            f"Tuning {self._base} ({self._run.stage}, {config.model.fine_tuning}) on "
            f"{paddle.get_device()}" + (f", {ranks} ranks" if ranks > 1 else "")
        )
        if config.inert_keys:
            self._voice.note(
                f"These keys have no effect on results: {', '.join(config.inert_keys)}."
            )
        for note in self._loss.notes():
            self._voice.note(note)

    def _check_nothing_is_ignored(self, files: ModelFiles) -> None:
        self._loss.check_settings()
        if files.attention_dropout and self._config.model.attention_dropout is None:
            raise ConfigError(
                f"{files.name} asks to be trained with attention_dropout: "
                f"{files.attention_dropout}, which is not implemented. To train it without, add "
                "attention_dropout=0."
            )
        settings, usual = self._config.flat(), default_settings()
        starts = ("lora_", "rslora") * (not self._is_lora) + ("moe_",) * (not files.has_experts)
        if idle := [key for key in usual if key.startswith(starts) and settings[key] != usual[key]]:
            self._voice.note(f"This run has nothing for these keys to act on: {', '.join(idle)}.")

    def _best(self, scoring: Scoring, held_out: list[BatchLoader]) -> BestMetricTracker:
        figures = {"loss": True, **dict.fromkeys(("token_accuracy", *self._loss.figures), False)}
        figures |= {name: metric.lower_is_better for name, metric in scoring.metrics.items()}
        rows = [source["content"] for stream in held_out for source in stream.dataset.identity()]
        return BestMetricTracker(self._run, figures, rows)

    def _open_streams(self) -> list[BatchLoader]:
        """For training, and then for evaluation if there is any."""
        streams = open_loaders(self._config, "train", *["eval"] * self._evaluates)
        self._loss.check(streams[0].dataset)
        first, *rest = (counted(sum(stream.plan.quotas), "row") for stream in streams)
        self._voice.note(f"Data: {first} an epoch" + "".join(f", {n} for evaluation" for n in rest))
        datasets = [stream.dataset for stream in streams]
        for note in (*data_notes(datasets), *class_warnings(*datasets)):
            self._voice.warn(note)
        return streams

    def _resolve_runtime(self) -> Runtime:
        device = paddle.get_device()
        has_bf16 = all(ParallelDims.from_env().all_gather(has_bfloat16(device)))
        runtime = Runtime.of(
            self._run, device, ParallelDims.from_env(), trains=True, has_bf16=has_bf16
        )
        runtime.check_trainable(ParallelDims.from_env().world_size, is_lora=self._is_lora)
        return runtime

    def _as_begun(self, runtime: Runtime, resumed: Mapping[str, Any]) -> Runtime:
        """On the CPU, only another `compute_type` changes the precision of a run that goes on."""
        setting = resumed.get("settings", {}).get("compute_type")
        if runtime.device != "cpu" or setting != self._run.compute_type:
            return runtime
        was_rounded = resumed.get("compute_dtype") == "bfloat16"
        if was_rounded == (runtime.compute_dtype == "bfloat16"):
            return runtime
        if was_rounded:
            self._voice.warn(
                "This CPU has no bfloat16, so the run goes on in float32."
                + " Its references keep their rounding." * self._loss.needs_reference
            )
        else:
            self._voice.note("The run did not begin in bfloat16, and goes on in float32.")
        return dataclasses.replace(runtime, compute_dtype="float32")

    def _budget(
        self, subject: TrainableModel, stream: BatchLoader, runtime: Runtime
    ) -> MemoryBudget:
        """Warns before the weights are fetched."""
        card = DeviceSpec.here(
            runtime, subject.files.shape.head_dim, ParallelDims.from_env().local_size
        )
        budget = MemoryBudget(subject, stream, self._run, runtime, card)
        if warning := budget.warning():
            self._voice.warn(warning)
        return budget

    def _settle(
        self, subject: TrainableModel, resumed: dict[str, Any], stream: BatchLoader
    ) -> None:
        """What is trained, as far as that depends on the base's weights."""
        if subject.start:
            ParallelDims.from_env().from_first_rank(subject.check_start)
            self._voice.note(
                f"Going on from {subject.start.folder}, with its own layers, ranks and alphas."
            )
        if resumed:
            subject.keep_rows(resumed)
        elif finding := subject.teach(trained_specials(stream.dataset)):
            self._voice.warn(finding)

    def _train(
        self,
        subject: TrainableModel,
        runtime: Runtime,
        origin: RunIdentity,
        resumed: dict[str, Any],
        resolved: defaults.ResolvedConfig,
        held_out: list[BatchLoader],
        evaluation: Evaluator | None,
        best: BestMetricTracker,
    ) -> None:
        stream, run, model = resolved.stream, resolved.config.finetuning, subject.model
        done, processor = resumed.get("step", 0), stream.dataset.processor
        length = StepCounter.of(stream, run, done)
        self._home.check_length(length.total)
        schedule = Schedule.of(run, length)
        self._note_defaults(resolved, evaluation, length)
        if processor.image_inputs and (
            length.repeats() or evaluation or self._loss.needs_reference
        ):
            model.keep_features(int(run.image_cache_gb * (1 << 30)), of_training=length.repeats())
        self._voice.note("Loading the weights ...")
        sharding = load_for_training(subject, run, runtime, schedule)
        sides = build_aux_loss(
            model.shape, run, ParallelDims.from_env(), trains_routers=subject.trains_routers
        )
        stepper = Stepper(
            sharding,
            stream=stream,
            loss=self._loss,
            side_losses=sides,
            length=length,
            seed=run.seed,
        )
        if any(ParallelDims.from_env().all_gather(self._stop.is_requested)):
            raise self._stop.error("Stopped before the first step. Nothing has changed.")

        # A default stays one if the run goes on from its settings.yaml, which states them all.
        chosen = [k for k, v in self._chosen_earlier.items() if origin.settings.get(k) == v]
        chosen = sorted({*chosen, *resolved.chosen})
        writer = self._home.begin(origin, chosen, [stream, *held_out], done)
        self._note_plan(sharding, schedule, stream, done)
        keeper = CheckpointManager(
            sharding=sharding,
            base=subject.files,
            tuning=subject.tuning,
            processor=processor,
            usual=stream.dataset.usual(),
            references=self._loss.references,
            origin=origin,
            folder=self._folder,
            writer=writer,
            checkpoints_kept=run.save_total_limit,
            saved_step=done,
        )
        journal = MetricsLogger(
            self._voice, length, sum(stream.plan.quotas), resumed.get("tallies", {})
        )
        with contextlib.closing(journal), contextlib.closing(sharding):
            if writer:
                # An evaluation comes before its step's checkpoint, but for the last.
                is_owed = done >= length.total or resumed.get("owes_evaluation", False)
                trackers = self._home.trackers(writer, origin.settings, done)
                journal.write_to(writer.metrics, trackers, done, done - is_owed)
            hidden_size = model.shape.hidden_size
            verdict = Trainer(
                model=model,
                stream=stream,
                loss=self._loss,
                runtime=runtime,
                stepper=stepper,
                length=length,
                resumed=resumed,
                judge=TrainingEvaluator(
                    model=model,
                    evaluation=evaluation,
                    best=best,
                    journal=journal,
                    keeper=keeper,
                    voice=self._voice,
                    likely_causes=defaults.likely_causes(resolved, length.total, hidden_size),
                ),
                journal=journal,
                keeper=keeper,
                logging=Interval(run.logging_strategy, run.logging_steps),
                evaluating=Interval(run.evaluation_strategy, run.eval_steps),
                saving=Interval(run.save_strategy, run.save_steps),
                voice=self._voice,
                stop=self._stop,
            ).complete()
        self._voice.note(journal.summary())
        chat = f"erniekit chat {shlex.quote(str(self._folder.path))}"
        self._voice.note(f"Saved {keeper.result} and {self._folder.report}. Try it: {chat}")
        if verdict:
            self._voice.tell("warning" if verdict.is_a_failure else "note", str(verdict))

    def _note_defaults(
        self, resolved: defaults.ResolvedConfig, evaluation: Evaluator | None, length: StepCounter
    ) -> None:
        choices = [defaults.describe_choices(resolved), evaluation.choices if evaluation else ""]
        if any(choices):
            self._voice.note(f"Chosen by default: {' '.join(filter(None, choices))}")
        for warning in defaults.size_warnings(resolved, length.total):
            self._voice.warn(warning)

    def _note_plan(
        self, sharding: DataParallel, schedule: Schedule, stream: BatchLoader, done: int
    ) -> None:
        parameters = sum(int(p.size) for p in sharding.parameters.values())
        runtime = sharding.runtime
        self._voice.note(
            f"Plan: {schedule.length} of {defaults.describe_step(stream)}, "
            f"training {parameters:,} parameters"
            + f" in {runtime.compute_dtype}"
            + f", beside frozen projections in {runtime.quantisation}" * bool(runtime.quantisation)
            + (f". Resuming from {self._folder.checkpoints.folder(done)}." if done else "")
        )
        if schedule.warmup >= schedule.length.total:
            self._voice.warn(
                f"Warning: the warm-up of {counted(schedule.warmup, 'step')} starts at a rate of 0 "
                "and outlasts the run, so the model learns little or nothing. Set warmup_steps and "
                "warmup_ratio to 0, or raise num_train_epochs."
            )


def _origin_of(
    resolved: defaults.ResolvedConfig, files: ModelFiles, subject: TrainableModel, loss: Loss
) -> RunIdentity:
    return RunIdentity(
        settings=resolved.config.flat(),
        packs_per_step=resolved.stream.batch_layout.packs_per_step,
        model=_agreed_identity(files),
        model_digest=files.short_digest(),
        start=_agreed_start(subject),
        base_commit=hub.commit_of(files.name),
        scores=loss.scores_digest(resolved.stream.dataset),
    )


def _agreed_identity(files: ModelFiles) -> Mapping[str, Any]:
    """One rank of each node reads the weights for it."""
    first, *others = ParallelDims.from_env().all_gather(
        files.identity if ParallelDims.from_env().local_rank == 0 else None
    )
    for other in filter(None, others):
        if changed := provenance.differences(first, other):
            raise ConfigError(
                f"The nodes' copies of {files.name} differ ({some_of(changed)}). "
                "Give each the same model."
            )
    return first


def _agreed_start(subject: TrainableModel) -> Mapping[str, str] | None:
    first, *others = ParallelDims.from_env().all_gather(subject.start_record)
    if not all(provenance.is_same_start(first, other) for other in others):
        raise ConfigError("The nodes' copies of adapter_name_or_path differ. Give each the same.")
    return first
