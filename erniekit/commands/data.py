"""The commands that read data and need no Paddle: `check`, `preview`, `prepare` and `cache`."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erniekit.checkpoint.output_files import OutputFile
from erniekit.checkpoint.run_dir import RunDir
from erniekit.commands import html_pages
from erniekit.config import Config, FinetuningArguments
from erniekit.data import inspection
from erniekit.data.batching.loader import BatchLayout, BatchLoader
from erniekit.data.batching.plan import Plan
from erniekit.data.batching.step_counter import StepCounter
from erniekit.data.index import cache as index_cache
from erniekit.data.index.dataset import Dataset, data_warnings
from erniekit.data.index.format import MANIFEST, Reject, is_whole
from erniekit.data.sources.discovery import configured_sources
from erniekit.distributed import remove_abandoned_builds
from erniekit.errors import ConfigError, DataError
from erniekit.evaluation.examples import class_warnings
from erniekit.readers.base import build_preprocessor, reader_class
from erniekit.readers.options import tokenizer_name
from erniekit.training import defaults
from erniekit.training.run_dir_writer import skipped_rows, write_skipped_rows
from erniekit.utils.files import cache_folder, read_json, remove_folder
from erniekit.utils.text import excerpt, some_of

_PREVIEWED_SAMPLES = 3
_LISTED_CLASSES = 30


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """What `check` found in the training and evaluation data.

    Attributes:
        ok: Whether a run would accept the data: there is no fault, and no split is empty.
        images: The images in the usable rows. One that a row shows twice counts once.
        faults: The rows that cannot be read, or that would stop a run.
        warnings: The other rows that are dropped or trimmed.
        duplicates: The rows that have the same tokens as an earlier row.
        overlap: The evaluation rows whose prompt is also in the training data.
    """

    ok: bool
    rows: int
    images: int
    faults: list[Reject]
    warnings: list[Reject]
    duplicates: list[inspection.RowMatch]
    overlap: list[inspection.RowMatch]
    notes: list[str]


def check(
    config: Config, *, html: str | Path | OutputFile | None = None, overwrite: bool = False
) -> CheckReport:
    """List the faults, duplicates and overlap in a config's data.

    Faulty rows are reported. A file that cannot be read at all raises DataError. `html` names a
    page with charts to write, and `overwrite` lets it replace a file that erniekit did not write.
    """
    page = _html_file(html, config, overwrite)
    datasets = open_datasets(config)
    report = check_datasets(datasets)
    if page:
        splits = html_pages.describe_splits(datasets, config.finetuning.seed)
        html_pages.write_page(page, "check", config=config, report=report, splits=splits)
    return report


def check_datasets(datasets: dict[str, Dataset]) -> CheckReport:
    """Do the work of `check`, on what `open_datasets` returns."""
    training, evaluation = datasets["train"], datasets.get("eval")
    # With eval_split, both splits read the same files, which are counted once.
    indices = {s.name: s.index for dataset in datasets.values() for s in dataset.sources}
    rejects = [reject for index in indices.values() for reject in index.rejects()]
    fatal = {"faulty", *training.stopping_reasons}
    faults = [reject for reject in rejects if reject.reason in fatal]
    empty = [dataset for dataset in datasets.values() if inspection.is_empty(dataset)]
    notes = [] if faults else [dataset.explain_empty() for dataset in empty]
    notes += [f"{name} adds no rows." for name in indices if not indices[name].manifest["records"]]
    notes += [*data_warnings(datasets.values()), *class_warnings(training, evaluation)]
    has_classes_fault = False
    if training.has_classes and not (faults or empty):
        counts = (f"{excerpt(name)} ({rows:,})" for name, rows in training.class_counts().items())
        notes.append(f"The classes, with their training rows: {some_of(counts, _LISTED_CLASSES)}.")
        try:
            training.head_labels()
        except DataError as error:
            has_classes_fault = True
            notes.append(str(error))
    duplicates = [row for split in datasets.values() for row in inspection.find_duplicates(split)]
    return CheckReport(
        ok=not (faults or empty or has_classes_fault),
        rows=sum(index.manifest["records"] for index in indices.values()),
        images=sum(map(inspection.count_images, indices.values())),
        faults=faults,
        warnings=[reject for reject in rejects if reject.reason not in fatal],
        duplicates=duplicates,
        overlap=list(inspection.find_overlap(training, evaluation)) if evaluation else [],
        notes=notes,
    )


def _html_file(
    html: str | Path | OutputFile | None, config: Config, overwrite: bool
) -> OutputFile | None:
    """Check that a page may be written to `html`, unless the caller has done so."""
    if isinstance(html, OutputFile):
        return html
    return OutputFile("--html", Path(html), config.data, overwrite=overwrite) if html else None


@dataclass(frozen=True, kw_only=True)
class StepPreview:
    """One step of the run: its place among all `steps`, and the `file:line` of its `rows`."""

    number: int
    steps: int
    steps_are_estimated: bool
    epoch: int
    trained_tokens: int
    rows: list[str]


@dataclass(frozen=True, kw_only=True)
class Preview:
    """Samples as the model will see them, and the step that was asked for, if any."""

    step: StepPreview | None
    samples: list[inspection.SampleText]
    notes: list[str]
    faulty_rows: int


def preview(
    config: Config,
    *,
    samples: int | None = None,
    step: int | None = None,
    html: str | Path | OutputFile | None = None,
    overwrite: bool = False,
) -> Preview:
    """Decode training samples, with their trained tokens marked.

    `samples` is how many to take from each source, by default 3. With `step`, counted from 1, the
    samples come from that step, and by default there are none unless a page is written. `html`
    and `overwrite` are as in `check`.
    """
    page = _html_file(html, config, overwrite)
    dataset = open_datasets(config)["train"]
    if inspection.is_empty(dataset):
        raise DataError(dataset.explain_empty())
    limit = samples or _PREVIEWED_SAMPLES
    if step is None:
        step_preview = None
        sample_ids = [sample_id for ids in dataset.members() for sample_id in ids[:limit]]
    else:
        step_preview, sample_ids = _preview_step(config, dataset, step)
        sample_ids = sample_ids[:limit] if samples or page else []
    texts = [text for n in sample_ids for text in inspection.decode_sample(dataset, n)]
    notes = [note for _, note in dataset.notes() if "faulty" not in note] + data_warnings([dataset])
    if page:
        html_pages.write_page(page, "preview", samples=texts)
    return Preview(
        step=step_preview, samples=texts, notes=notes, faulty_rows=dataset.count("faulty")
    )


def _preview_step(config: Config, dataset: Dataset, number: int) -> tuple[StepPreview, list[int]]:
    """Find a step of the planned run. Return it, and the ids of its samples."""
    config, loader, _ = _plan_run(config, dataset)
    counter = StepCounter.from_args(loader, config.finetuning)
    if not 1 <= number <= counter.total:
        raise ConfigError(f"--step {number}: this run has {counter}.")
    steps = itertools.chain.from_iterable(map(loader.steps, itertools.count()))
    step = next(itertools.islice(steps, (number - 1) // config.finetuning.num_iterations, None))
    step_preview = StepPreview(
        number=number,
        steps=counter.total,
        steps_are_estimated=not counter.is_exact,
        epoch=step.epoch,
        trained_tokens=step.counts["tokens"],
        rows=loader.places(step),
    )
    return step_preview, sorted(set(step.entries["sample"].tolist()))


@dataclass(frozen=True, kw_only=True)
class PrepareReport:
    """The plan of the run that a config describes.

    Attributes:
        samples_per_step, packs_per_step: The size of a step. One of the two is None.
        step_description: That size in words, such as "2 packs (about 50 examples)".
        chosen: The settings that the config left out, with the values chosen for them.
        chosen_description: Those of them that affect this run, as `key=value`.
        skipped_rows_file: The file that lists the skipped rows, if any row is faulty.
    """

    training: inspection.PlanSummary
    evaluation: inspection.PlanSummary | None
    ranks: int
    samples_per_step: int | None
    packs_per_step: int | None
    step_description: str
    steps: int
    steps_are_estimated: bool
    chosen: dict[str, Any]
    chosen_description: str
    notes: list[str]
    skipped_rows_file: Path | None


def prepare(config: Config) -> PrepareReport:
    """Build the indices of a config's data, and plan its run. Raises where `train` would."""
    datasets = open_datasets(config)
    for dataset in datasets.values():
        dataset.enforce_policies()
    datasets["train"].head_labels()  # Refuses labels that are no classes.
    resolved = _plan_run(config, datasets["train"])
    args, loader = resolved.config.finetuning, resolved.loader
    training = inspection.summarise(loader.plan)  # It packs the first epoch, so counting is free.
    counter = StepCounter.from_args(loader, args)
    is_one_epoch = args.max_steps < 0 and args.num_train_epochs == 1
    steps = loader.step_count(0) * args.num_iterations if is_one_epoch else counter.total
    evaluation = None
    if "eval" in datasets:
        evaluation = inspection.summarise(Plan(datasets["eval"], seed=0, split="eval"))
    return PrepareReport(
        training=training,
        evaluation=evaluation,
        ranks=loader.batch_layout.world_size,
        samples_per_step=loader.plan.samples_per_step,
        packs_per_step=None if loader.plan.samples_per_step else loader.batch_layout.packs_per_step,
        step_description=defaults.describe_step(loader),
        steps=steps,
        steps_are_estimated=not (is_one_epoch or counter.is_exact),
        chosen=resolved.chosen,
        chosen_description=defaults.describe_choices(resolved),
        notes=[*data_warnings(datasets.values()), *defaults.size_warnings(resolved, steps)],
        skipped_rows_file=_write_skipped_rows(config, datasets),
    )


def _write_skipped_rows(config: Config, datasets: dict[str, Dataset]) -> Path | None:
    """List the skipped rows in the run's folder, or in the cache if that folder must not change."""
    if not any(dataset.count("faulty") for dataset in datasets.values()):
        return None
    run_dir, skipped = RunDir(config.finetuning.output_dir), skipped_rows(datasets.values())
    if write_skipped_rows(run_dir, skipped):
        return run_dir.skipped_file
    return index_cache.cache_skipped_rows(cache_folder(config.data.cache_dir), skipped)


@dataclass(frozen=True, kw_only=True)
class CachedIndex:
    """A complete index in the cache, and what it was built from."""

    size_bytes: int
    files: list[str]
    samples: int
    tokenizer: str
    max_seq_len: int


@dataclass(frozen=True, kw_only=True)
class CacheReport:
    """What the cache held when `cache` was called.

    The counts include incomplete indices. `indices` lists the complete ones that are still there.
    """

    folder: Path
    index_count: int
    image_count: int
    size_bytes: int
    indices: list[CachedIndex]


def cache(cache_dir: str | None = None, *, clear: bool = False) -> CacheReport:
    """List the cached indices and images. With `clear`, delete them: they are rebuilt on need."""
    folder = cache_folder(cache_dir)
    index_folders = index_cache.cached_indices(folder)
    images = index_cache.cached_images(folder)
    total = sum(path.stat().st_size for path in images)
    indices = []
    for index_folder in index_folders:
        size = sum(path.stat().st_size for path in index_folder.iterdir())
        total += size
        if clear:
            remove_folder(index_folder)
        elif is_whole(index_folder):
            manifest = read_json(index_folder / MANIFEST)
            facts = {key: manifest[key] for key in ("files", "samples", "tokenizer")}
            max_seq_len = manifest["ingredients"]["max_seq_len"]
            indices.append(CachedIndex(size_bytes=size, max_seq_len=max_seq_len, **facts))
    if clear:
        remove_abandoned_builds(folder)
        for path in (*index_cache.cached_small_files(folder), *images):
            path.unlink(missing_ok=True)
    return CacheReport(
        folder=folder,
        index_count=len(index_folders),
        image_count=len(images),
        size_bytes=total,
        indices=indices,
    )


def open_datasets(config: Config) -> dict[str, Dataset]:
    """Open `train`, and `eval` if the config has such data. No policy on bad rows is enforced."""
    reader = reader_class(config.finetuning.data_stage, config.data.reader, config.model.base)
    preprocessor = build_preprocessor(reader, tokenizer_name(config.model), config.data)
    splits = ["train", "eval"] if config.data.has_eval_data else ["train"]
    return {s: Dataset.open(configured_sources(config.data, s), preprocessor, s) for s in splits}


def build_training_loader(args: FinetuningArguments, dataset: Dataset) -> BatchLoader:
    """Build rank 0's loader. `nproc_per_node: auto` counts as 1: only Paddle can count devices."""
    ranks = args.nnodes * (args.nproc_per_node if isinstance(args.nproc_per_node, int) else 1)
    plan = Plan(dataset, seed=args.seed, split="train", samples_per_step=args.samples_per_step)
    return BatchLoader(
        plan, BatchLayout.from_args(args, 0, max(1, ranks // args.tensor_parallel_degree))
    )


def defaults_to_resume_with(config: Config) -> defaults.Settings:
    """Return the defaults that the run in `output_dir` chose, if `train` would resume that run."""
    run_dir = RunDir(config.finetuning.output_dir)
    if config.finetuning.overwrite_output_dir or not (run_dir.has_run and run_dir.weight_folders()):
        return {}
    # `output_dir` may be the default, and hold a run on other data or a trial on a few rows.
    stored, settings = run_dir.settings(), config.flat()
    keys = "train_dataset_path", "train_dataset_prob", "mix_strategy", "max_samples", "eval_split"
    if any(stored.get(key, settings[key]) != settings[key] for key in keys):
        return {}
    return defaults.defaults_to_keep(config, defaults.stored_defaults(run_dir))


def _plan_run(config: Config, dataset: Dataset) -> defaults.ResolvedConfig:
    """Choose the step size and the epochs as `train` would."""
    loader = build_training_loader(config.finetuning, dataset)
    return defaults.resolve_size(config, loader, defaults_to_resume_with(config))
