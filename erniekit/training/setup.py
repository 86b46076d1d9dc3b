"""Build a `Trainer` from a config on one rank. Each decision is made here once, and handed down."""

import contextlib
import dataclasses
import math
import shlex
from collections.abc import Callable
from functools import partial

import paddle

from erniekit import hub
from erniekit.algorithms.base import build_algorithm
from erniekit.checkpoint import provenance
from erniekit.checkpoint.loading import join_projections
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.checkpoint.output_files import input_files
from erniekit.checkpoint.run_dir import RunDir
from erniekit.checkpoint.trainable_model import TrainableModel
from erniekit.checkpoint.training_state import CheckpointState
from erniekit.checkpoint.tuned_model import check_base
from erniekit.config import Config, FinetuningArguments
from erniekit.config.config import default_settings, public_settings
from erniekit.config.runtime import Runtime, check_layout, has_bfloat16, on_device
from erniekit.data.batching.loader import BatchLoader
from erniekit.data.batching.step_counter import StepCounter
from erniekit.device_memory import explain_out_of_memory
from erniekit.diagnostics.memory_budget import DeviceSpec, MemoryBudget
from erniekit.distributed import ParallelDims
from erniekit.errors import ConfigError
from erniekit.evaluation.evaluator import BaseEvaluator
from erniekit.evaluation.examples import class_warnings, describe_answers
from erniekit.evaluation.scoring import Scoring
from erniekit.losses.base import Loss
from erniekit.losses.moe_aux import build_aux_loss
from erniekit.models.lora import get_adapters
from erniekit.models.placement import whole_shape
from erniekit.ops.collectives import Degrees
from erniekit.training import defaults
from erniekit.training.checkpoint_manager import CheckpointManager
from erniekit.training.data_setup import check_fit, data_notes, open_loaders, trained_specials
from erniekit.training.events import Callback, EventEmitter, EventLog, RunResult, StopRequest
from erniekit.training.gradients import GradClipAndScaler
from erniekit.training.metrics_logger import MetricsLogger
from erniekit.training.optimizer import AdamW, LRSchedule
from erniekit.training.parallel.data_parallel import DataParallel, Stage1, Stage2
from erniekit.training.parallel.groups import ProcessGroups
from erniekit.training.parallel.stage3 import Stage3
from erniekit.training.report import Reporter
from erniekit.training.resume import ResumeManager, RunIdentity, choose_base_commit
from erniekit.training.run_dir_writer import RunDirLock, lock_run_dir
from erniekit.training.trackers import TrackedRun, Trackers, check_installed
from erniekit.training.trainer import BestMetricTracker, Trainer
from erniekit.utils.text import counted, some_of

#: By ZeRO stage, as `Runtime.stage` gives it.
_PARALLEL_CLASSES: tuple[type[DataParallel], ...] = (DataParallel, Stage1, Stage2, Stage3)


@dataclasses.dataclass(frozen=True)
class RunContext:
    """What a rank has before it reads any data. Only rank 0 has a `lock`."""

    run_dir: RunDir
    lock: RunDirLock | None
    dims: ParallelDims
    event_log: EventLog
    stop: StopRequest


def run_training(
    config: Config,
    listener: Callback,
    stop: StopRequest,
    dims: ParallelDims,
    on_joined: Callable[[], object] = lambda: None,
) -> RunResult:
    """Do this rank's part of a run: take the device, lock `output_dir`, and train.

    `on_joined` is called once the ranks can exchange values.
    """
    args, run_dir = config.finetuning, RunDir(config.finetuning.output_dir)
    event_log = EventLog(listener)
    dims = dataclasses.replace(dims, tp_size=args.tensor_parallel_degree)
    # Only rank 0 reads and writes the folder, which may be local to its node.
    locking = lock_run_dir(run_dir, stop.request) if dims.rank == 0 else contextlib.nullcontext()
    with on_device(args.device, dims), locking as lock, event_log.recording_the_end():
        on_joined()
        check_layout(args, paddle.get_device(), dims.world_size)
        commit = dims.from_first_rank(
            lambda: choose_base_commit(run_dir, config.model, overwrites=args.overwrite_output_dir)
        )
        with hub.pinned_commit(config.model.base, commit):
            _build_and_train(config, RunContext(run_dir, lock, dims, event_log, stop))
        metrics = dims.from_first_rank(run_dir.metrics.latest)
    return RunResult(folder=run_dir.path, steps=metrics.pop("step", 0), metrics=metrics)


def _build_and_train(config: Config, context: RunContext) -> None:
    with contextlib.ExitStack() as cleanup:
        trainer = build_trainer(config, context, cleanup)
        if trainer is None:
            return
        verdict = trainer.train()
    emitter, run_dir = trainer.emitter, context.run_dir
    emitter.note(trainer.metrics_logger.summary(), code="throughput")
    saved = f"Saved {trainer.checkpoints.result} and {run_dir.report}."
    command = trainer.algorithm.try_command.format(run=shlex.quote(str(run_dir.path)))
    emitter.note(f"{saved} Try it: {command}", code="result_saved")
    if verdict and verdict.is_a_failure:
        emitter.warn(str(verdict), code="verdict_failed")
    elif verdict:
        emitter.note(str(verdict), code="verdict")


def build_trainer(
    config: Config, context: RunContext, cleanup: contextlib.ExitStack
) -> Trainer | None:
    """Build this rank's trainer, or return None if `output_dir` holds this run, finished.

    The quick checks come first and the weights last, and the folder is changed only after both.
    `config` is as the user gave it. `cleanup` must stay open while the trainer is used.
    """
    run_dir, dims, args = context.run_dir, context.dims, config.finetuning
    emitter = EventEmitter(context.event_log)

    # 1. What `output_dir` holds. A run in it keeps the defaults that it began with.
    earlier_defaults = dims.from_first_rank(lambda: defaults.stored_defaults(run_dir))
    kept_defaults = defaults.defaults_to_keep(config, earlier_defaults)
    settings = config.flat() | kept_defaults
    resume = ResumeManager(run_dir, context.lock, emitter, dims, config.model, args, settings)
    algorithm = build_algorithm(args, dims)
    loss = algorithm.loss
    if context.lock:
        other_models = (
            RunDir(name).result or RunDir(name).path for name in algorithm.other_models()
        )
        context.lock.check_inputs([*input_files(config.data), *other_models])
    if resume.is_finished:
        splits = ("train", "eval") if resume.selects_on_eval_data else ("train",)
        loader, *eval_loaders = open_loaders(config.with_settings(kept_defaults), *splits)
        resume.confirm_finished(loader, eval_loaders, loss.scores_digest(loader.dataset))
        return None

    # 2. The data, the precision, and the model without its weights.
    dims.from_first_rank(lambda: check_installed(args.report_to))
    _note_settings(config, loss, emitter, dims)
    scoring = Scoring.from_args(args)
    if scoring.metrics and not config.data.has_eval_data:
        text = "Warning: eval_metrics has no rows to score. Set eval_dataset_path or eval_split."
        emitter.warn(text, code="no_eval_data")
    train_data, *eval_loaders = _open_data(config, loss, emitter)
    base = ModelFiles(config.model.base)
    runtime = _build_runtime(config, dims)
    processor, hidden_size = train_data.dataset.processor, base.config.hidden_size
    resolved = defaults.resolve(config, train_data, hidden_size, kept_defaults)
    tokenizer, labels = processor.tokenizer, train_data.dataset.head_labels()
    trainable = TrainableModel(base, resolved.config.model, tokenizer, runtime, labels)
    degrees = Degrees(runtime.tensor_parallel, runtime.expert_parallel)
    trainable.check_layout(degrees, runtime.quantisation)
    datasets = [loader.dataset for loader in (train_data, *eval_loaders)]
    for warning in check_fit(trainable.files, datasets):
        emitter.warn(warning, code="context_exceeded")

    # 3. The checkpoint to resume from. A resumed run keeps its defaults and precision.
    identity = _build_identity(resolved, trainable, loss, dims)
    resumed = resume.resume(identity, resolved.loader)
    if not (resumed or resume.is_extending):
        if earlier_defaults:  # The folder's run is replaced, so its defaults do not hold.
            earlier_defaults = {}
            resolved = defaults.resolve(config, train_data, hidden_size, {})
            trainable = TrainableModel(base, resolved.config.model, tokenizer, runtime, labels)
            identity = _build_identity(resolved, trainable, loss, dims)
        _check_unused_settings(config, base, loss, emitter)
    if resumed and _resumes_in_float32(resumed, runtime, args, loss, emitter):
        runtime = dataclasses.replace(runtime, compute_dtype="float32")
        trainable = TrainableModel(base, resolved.config.model, tokenizer, runtime, labels)
    if runtime.ignored_keys:
        emitter.note(
            f"This CPU computes in {runtime.compute_dtype}, unsharded, so these do not apply: "
            f"{', '.join(runtime.ignored_keys)}.",
            code="settings_unused",
        )
    if runtime.sharding != "none" and runtime.expert_parallel == dims.dp_size > 1:
        emitter.note(
            "sharding has nothing to divide, since no two ranks hold the same experts.",
            code="settings_unused",
        )
    loader, steps_done = resolved.loader, resumed.step if resumed else 0

    # 4. Evaluation, and the memory estimate, which warns before the weights are downloaded.
    algorithm.args = resolved.config.finetuning  # It needs the chosen reward and step size.
    algorithm.set_up(loader, trainable.files, runtime)
    evaluator = None
    for eval_loader in eval_loaders:
        # A resumed run holds out the rows that it began with.
        eval_loader.plan = eval_loader.plan.with_version(loader.plan.version)
        evaluator = algorithm.build_evaluator(
            eval_loader, scoring, identity.answers, loader.dataset
        )
    best = _build_best_tracker(args, evaluator, eval_loaders)
    device = DeviceSpec.query(runtime, dims.local_size)
    other_parameters = partial(algorithm.frozen_parameters, trainable)
    budget = MemoryBudget(trainable, loader, args, runtime, device, other_parameters)
    if memory_warning := budget.warning():
        emitter.warn(memory_warning, code="low_memory")
    _choose_trained_rows(trainable, resumed, loader, emitter, dims)
    cleanup.enter_context(explain_out_of_memory(runtime.device, budget.out_of_memory_advice))

    # 5. The schedule, the weights and the optimizer. From here on, `args` has the chosen defaults.
    args = resolved.config.finetuning
    step_counter = StepCounter.from_args(loader, args, steps_done)
    resume.check_length(step_counter.total)
    schedule = LRSchedule.from_args(args, step_counter)
    _note_defaults(resolved, evaluator, step_counter.total, emitter)
    rereads_images = (
        step_counter.repeats() or bool(args.completions_per_prompt) or loader.dataset.shares_images
    )
    if processor.image_inputs and (rereads_images or evaluator or loss.needs_reference):
        cache_bytes = int(args.image_cache_gb * (1 << 30))
        trainable.model.cache_image_features(cache_bytes, of_training=rereads_images)
    emitter.note("Loading the weights ...", code="loading_weights")
    parallel = _load_and_parallelize(trainable, args, runtime, schedule)
    algorithm.groups = parallel.groups.model
    algorithm.load_other_models()
    identity = resume.with_other_models(identity, algorithm.other_models(), resumed)
    new_aux_loss = build_aux_loss(
        trainable.model.config, args, dims, trains_routers=trainable.trains_routers
    )
    if any(dims.all_gather(context.stop.is_requested)):
        raise context.stop.error("Stopped before the first step. Nothing has changed.")

    # 6. The run begins: only now is `output_dir` written to.
    # A default stays one if the run resumes from its settings.yaml, which states them all.
    chosen = {key for key, value in earlier_defaults.items() if identity.settings.get(key) == value}
    chosen.update(resolved.chosen)
    writer = resume.begin(identity, sorted(chosen), [loader, *eval_loaders], steps_done)
    context.event_log.begin(writer.events_file if writer else None)
    checkpoints = CheckpointManager(
        parallel=parallel,
        base=trainable.files,
        trainable=trainable.tuning,
        processor=processor,
        algorithm=algorithm,
        identity=identity,
        run_dir=run_dir,
        writer=writer,
        save_total_limit=args.save_total_limit,
        latest_step=steps_done,
    )
    _note_plan(parallel, schedule, loader, checkpoints, emitter)
    trackers = Trackers(emitter)
    epoch_rows = sum(loader.plan.quotas)
    metrics_logger = MetricsLogger(emitter, trackers, step_counter, epoch_rows, resumed)
    cleanup.callback(trackers.close)
    cleanup.callback(parallel.close)
    if writer:
        tracking_id = writer.tracking_id(is_new_run=not resumed)
        public = public_settings(identity.settings)
        trackers.open(args, run_dir, TrackedRun(run_dir.path.resolve().name, tracking_id, public))
        metrics_logger.write_to(run_dir.metrics, run_dir.sampled_groups)
    likely_causes = defaults.likely_causes(resolved, step_counter.total, hidden_size)
    return Trainer(
        args=args,
        parallel=parallel,
        loader=loader,
        algorithm=algorithm,
        new_aux_loss=new_aux_loss,
        step_counter=step_counter,
        identity=identity,
        trainable=trainable,
        resumed=resumed,
        evaluator=evaluator,
        best=best,
        checkpoints=checkpoints,
        metrics_logger=metrics_logger,
        reporter=Reporter(run_dir, writer, emitter, likely_causes),
        emitter=emitter,
        stop=context.stop,
    )


def _open_data(config: Config, loss: Loss, emitter: EventEmitter) -> list[BatchLoader]:
    """Open the training loader, and then the evaluation loader if the run evaluates."""
    splits = ["train"]
    if config.data.has_eval_data and config.finetuning.do_eval:
        splits.append("eval")
    loaders = open_loaders(config, *splits)
    loss.check(loaders[0].dataset)
    train_rows, *eval_rows = (counted(sum(loader.plan.quotas), "row") for loader in loaders)
    sizes = [f"{train_rows} an epoch", *(f"{rows} for evaluation" for rows in eval_rows)]
    emitter.note(f"Data: {', '.join(sizes)}", code="data_size")
    datasets = [loader.dataset for loader in loaders]
    for warning in (*data_notes(datasets), *class_warnings(*datasets)):
        emitter.warn(warning, code="data_warning")
    return loaders


def _build_runtime(config: Config, dims: ParallelDims) -> Runtime:
    """Choose the precision and sharding. bf16 is used only if every rank has it."""
    device = paddle.get_device()
    has_bf16 = all(dims.all_gather(has_bfloat16(device)))
    runtime = Runtime.from_args(config.finetuning, device, dims, trains=True, has_bf16=has_bf16)
    runtime.check_trainable(dims.dp_size, is_lora=config.model.fine_tuning == "LoRA")
    return runtime


def _build_identity(
    resolved: defaults.ResolvedConfig, trainable: TrainableModel, loss: Loss, dims: ParallelDims
) -> RunIdentity:
    """Describe what the run is made from. Raises unless all nodes have the same weights."""
    base = trainable.base
    # One rank of each node hashes the weights.
    model, *other_models = dims.all_gather(base.identity if dims.local_rank == 0 else None)
    for other in filter(None, other_models):
        if changed := provenance.differences(model, other):
            raise ConfigError(
                f"The nodes' copies of {base.name} differ ({some_of(changed)}). "
                "Give each the same model."
            )
    adapter, *other_adapters = dims.all_gather(trainable.initial_adapter_identity)
    if not all(provenance.is_same_adapter(adapter, other) for other in other_adapters):
        raise ConfigError("The nodes' copies of adapter_name_or_path differ. Give each the same.")
    return RunIdentity(
        settings=resolved.config.flat(),
        packs_per_step=resolved.loader.batch_layout.packs_per_step,
        base=base,
        base_commit=hub.resolve_commit(base.name),
        model_identity=model,
        initial_adapter=adapter,
        scores=loss.scores_digest(resolved.loader.dataset),
        prompt_defaults=resolved.loader.dataset.prompt_defaults(),
        answers=describe_answers(resolved.loader.dataset),
    )


def _check_unused_settings(
    config: Config, base: ModelFiles, loss: Loss, emitter: EventEmitter
) -> None:
    """Refuse settings that a new run must not ignore, and note the harmless unused ones."""
    loss.check_settings()
    if base.attention_dropout and config.model.attention_dropout is None:
        raise ConfigError(
            f"{base.name} asks to be trained with attention_dropout: {base.attention_dropout}, "
            "which is not implemented. To train it without, add attention_dropout=0."
        )
    prefixes: tuple[str, ...] = ()
    if config.model.fine_tuning != "LoRA":
        prefixes += ("lora_", "rslora")
    if not base.has_experts:
        prefixes += ("moe_",)
    if not config.data.tools:
        prefixes += ("tool_timeout", "max_tool_calling_iterations")
    if "length_penalty" not in config.finetuning.reward_funcs:
        prefixes += ("soft_punish_cache",)
    settings = config.flat()
    changed = [key for key, default in default_settings().items() if settings[key] != default]
    if unused := [key for key in changed if key.startswith(prefixes)]:
        text = f"This run has nothing for these keys to act on: {', '.join(unused)}."
        emitter.note(text, code="settings_unused")


def _resumes_in_float32(
    resumed: CheckpointState,
    runtime: Runtime,
    args: FinetuningArguments,
    loss: Loss,
    emitter: EventEmitter,
) -> bool:
    """Whether a run on the CPU must use float32, because only one of its two CPUs chose bf16.

    Another `compute_type` is the user's choice, and is followed.
    """
    if runtime.device != "cpu" or resumed.settings["compute_type"] != args.compute_type:
        return False
    was_bf16 = resumed.compute_dtype == "bfloat16"
    if was_bf16 == (runtime.compute_dtype == "bfloat16"):
        return False
    if was_bf16:
        text = "This CPU has no bfloat16, so the run resumes in float32."
        if loss.needs_reference:
            text += " Its references keep their rounding."
        emitter.warn(text, code="bf16_unavailable")
    else:
        text = "The run did not begin in bfloat16, and resumes in float32."
        emitter.note(text, code="stays_float32")
    return True


def _build_best_tracker(
    args: FinetuningArguments, evaluator: BaseEvaluator | None, eval_loaders: list[BatchLoader]
) -> BestMetricTracker:
    lower_is_better = evaluator.lower_is_better if evaluator else {"loss": True}
    digests = [source["content"] for loader in eval_loaders for source in loader.dataset.identity()]
    return BestMetricTracker(args, lower_is_better, digests)


def _choose_trained_rows(
    trainable: TrainableModel,
    resumed: CheckpointState | None,
    loader: BatchLoader,
    emitter: EventEmitter,
    dims: ParallelDims,
) -> None:
    """Check the initial adapter and choose the embedding rows to train, by the base's weights."""
    if trainable.initial_adapter:
        folder = trainable.initial_adapter.folder
        dims.from_first_rank(lambda: check_base(folder, trainable.base))
        text = f"Starting from {folder}, with its own layers, ranks and alphas."
        emitter.note(text, code="initial_adapter")
    if old := trainable.replaced_head:
        emitter.warn(
            f"Warning: the model's head has the outputs {some_of(old.labels)}, which do not fit "
            "these rows. It is replaced by a new one.",
            code="head_replaced",
        )
    if resumed:
        trainable.restore_trained_rows(resumed)
    elif warning := trainable.train_untrained_tokens(trained_specials(loader.dataset)):
        emitter.warn(warning, code="untrained_tokens")


def _load_and_parallelize(
    trainable: TrainableModel, args: FinetuningArguments, runtime: Runtime, schedule: LRSchedule
) -> DataParallel:
    """Load the weights, build the optimizer, and shard both. Every rank calls this."""
    model, dp_size = trainable.model, runtime.dims.dp_size
    weight_loader = trainable.add_adapters(args.seed)
    if runtime.dims.world_size > 1:  # One seed gives other numbers on another kind of accelerator.
        for adapter in get_adapters(model).values():
            paddle.distributed.broadcast(adapter.lora_A, 0)
            paddle.distributed.broadcast(adapter.lora_B, 0)
    groups = ProcessGroups.create(runtime)
    weight_loader.divide(groups.model)
    if runtime.device == "cpu":
        weight_loader.keep_frozen_in_bf16(runtime.compute_dtype)
    else:
        join_projections(model, runtime.weight_dtype)
    weight_loader.quantise(runtime.quantisation)
    scaler = GradClipAndScaler(args.max_grad_norm, runtime, groups, model.parameters())
    adamw = AdamW(model, args, runtime, schedule.learning_rate, scaler)
    return _PARALLEL_CLASSES[runtime.stage(dp_size)](model, weight_loader, adamw, runtime, groups)


def _note_settings(config: Config, loss: Loss, emitter: EventEmitter, dims: ParallelDims) -> None:
    method = f"{config.finetuning.stage}, {config.model.fine_tuning}"
    text = f"Tuning {config.model.base} ({method}) on {paddle.get_device()}"
    if dims.world_size > 1:
        text += f", {dims.world_size} ranks"
    for key in ("tensor_parallel_degree", "expert_parallel_degree"):
        if (degree := getattr(config.finetuning, key)) > 1:
            text += f", {key}={degree}"
    emitter.note(text, code="run_summary")
    if config.dialect:
        text = f"This is a config of {config.dialect}, whose defaults apply to what it leaves out."
        emitter.note(" ".join((text, *config.dialect_notes)), code="config_dialect")
    if config.inert_keys:
        text = f"These keys have no effect on results: {', '.join(config.inert_keys)}."
        emitter.note(text, code="settings_unused")
    for note in loss.notes():
        emitter.note(note, code="loss_note")


def _note_defaults(
    resolved: defaults.ResolvedConfig,
    evaluator: BaseEvaluator | None,
    steps: int,
    emitter: EventEmitter,
) -> None:
    choices = [defaults.describe_choices(resolved)]
    if evaluator:
        choices.append(evaluator.chosen_defaults)
    if any(choices):
        text = f"Chosen by default: {' '.join(filter(None, choices))}"
        emitter.note(text, code="defaults_chosen")
    for warning in defaults.size_warnings(resolved, steps):
        emitter.warn(warning, code="run_size")


def _note_plan(
    parallel: DataParallel,
    schedule: LRSchedule,
    loader: BatchLoader,
    checkpoints: CheckpointManager,
    emitter: EventEmitter,
) -> None:
    parameters = sum(math.prod(whole_shape(p)) for p in checkpoints.tensors.parameters.values())
    text = f"Plan: {schedule.step_counter} of {defaults.describe_step(loader)}, "
    text += f"training {parameters:,} parameters in {parallel.runtime.compute_dtype}"
    if parallel.runtime.quantisation:
        text += f", beside frozen projections in {parallel.runtime.quantisation}"
    if checkpoints.latest_step:
        text += f". Resuming from {checkpoints.latest}."
    emitter.note(text, code="plan")
    if schedule.warmup_steps >= schedule.step_counter.total:
        emitter.warn(
            f"Warning: the warm-up of {counted(schedule.warmup_steps, 'step')} starts at a "
            "learning rate of 0 and outlasts the run, so the model learns little or nothing. Set "
            "warmup_steps and warmup_ratio to 0, or raise num_train_epochs.",
            code="warmup_too_long",
        )
