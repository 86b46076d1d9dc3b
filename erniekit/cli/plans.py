"""A config's datasets and steps without Paddle, for the data verbs."""

from collections.abc import Iterator
from typing import Any

from erniekit.checkpoint.run_dir import RunDir
from erniekit.config import Config, FinetuningArguments
from erniekit.data.batching.loader import BatchLayout, BatchLoader
from erniekit.data.batching.plan import Plan
from erniekit.data.index.dataset import Dataset
from erniekit.data.sources.discovery import configured_sources
from erniekit.readers.base import build_preprocessor, reader_class
from erniekit.readers.options import tokenizer_name
from erniekit.training import defaults
from erniekit.utils.text import counted

_REASONS = {
    "faulty": "faulty",
    "too_long": "too long",
    "untrained": "with nothing to train",
    "header": "a repeated header",
}


def open_datasets(config: Config) -> dict[str, Dataset]:
    """`train`, and `eval` if the config has such data. No policy is enforced yet."""
    preprocessor = build_preprocessor(
        reader_class(config.finetuning.stage, config.data.reader, config.model.base),
        tokenizer_name(config.model),
        config.data,
    )
    splits = ["train", "eval"] if config.data.has_eval_data else ["train"]
    return {s: Dataset.open(configured_sources(config.data, s), preprocessor, s) for s in splits}


def training_stream(run: FinetuningArguments, dataset: Dataset) -> BatchLoader:
    """Rank 0's. Counts `nproc_per_node: auto` as one: only Paddle can count the cards."""
    ranks = run.nnodes * (run.nproc_per_node if isinstance(run.nproc_per_node, int) else 1)
    plan = Plan(dataset, seed=run.seed, split="train", samples_per_step=run.samples_per_step)
    return BatchLoader(plan, BatchLayout.of(run, 0, ranks))


def planned_run(config: Config, dataset: Dataset) -> defaults.ResolvedConfig:
    """The steps that `train` would take, with the defaults of the run that it would go on with."""
    stream = training_stream(config.finetuning, dataset)
    return defaults.resolve_size(config, stream, kept_defaults(config))


def kept_defaults(config: Config) -> defaults.Settings:
    folder = RunDir(config.finetuning.output_dir)
    if config.finetuning.overwrite_output_dir or not (folder.holds_a_run and folder.progress()):
        return {}
    # `output_dir` may be the default, and hold a run on other data.
    if folder.settings().get("train_dataset_path") != list(config.data.train_dataset_path):
        return {}
    return defaults.still_unset(config, defaults.chosen_earlier(folder))


def source_lines(source: dict[str, Any]) -> Iterator[str]:
    parts = [f"{source['kept']:,} kept"]
    parts += [f"{source['trimmed']:,} of them trimmed"] * bool(source["trimmed"])
    parts += [f"{source['in_other_split']:,} in the other split"] * bool(source["in_other_split"])
    parts += [f"{n:,} dropped ({_REASONS[reason]})" for reason, n in source["dropped"].items()]
    yield f"  {source['path']}: {counted(source['rows'], 'row')}, {', '.join(parts)}"
    if not source["kept"]:
        yield "    It is empty, and left out."
        return
    yield (
        f"    {counted(source['rows_per_epoch'], 'row')} an epoch, with "
        f"{source['trained_tokens']:,} trained tokens ({source['token_share']:.1%} of all)"
    )
