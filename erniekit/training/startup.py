"""The way into training and evaluation: the quick checks first, PaddleNLP and weights last."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from erniekit import distributed, hub
from erniekit.config import Config
from erniekit.device import import_paddle, keep_freed_memory, select_device
from erniekit.errors import ConfigError
from erniekit.messages import counted
from erniekit.models.shape import Architecture
from erniekit.readers.base import BaseReader
from erniekit.readers.choice import reader_class
from erniekit.runs import folder as output
from erniekit.runs.resuming import resume
from erniekit.training.journal import say


@contextlib.contextmanager
def on_device(name: str) -> Iterator[None]:
    """Select the device, and join the other ranks if there are any."""
    if distributed.world_size() > 1 and ":" in name:
        raise ConfigError(
            f"device: {name} would put every rank on one card. Write {name.partition(':')[0]}, "
            "and choose the cards with CUDA_VISIBLE_DEVICES or XPU_VISIBLE_DEVICES."
        )
    select_device(name)
    if import_paddle().get_device() == "cpu":
        keep_freed_memory()
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Paddle's handler prints a C++ stack.
    with distributed.joined():
        yield


def train(config: Config) -> None:
    first = distributed.rank() == 0
    with on_device(config.finetuning.device), contextlib.ExitStack() as stack:
        if first:
            stack.enter_context(output.claimed(config))
        result = output.finished_result(config) if first else None
        if finished := distributed.exchange(result and str(result))[0]:
            reader_state = open_reader(config, "train").state_dict()
            if first:
                output.check_same_data(config, reader_state)
            say(
                f"This run is already finished: see {finished}. "
                "To redo it, add overwrite_output_dir=true."
            )
            return
        _note_settings(config)
        reader = open_reader(config, "train")
        evaluates = config.data.has_eval_data and config.finetuning.do_eval
        eval_reader = open_reader(config, "eval") if evaluates else None
        _note_data(config, reader, eval_reader)
        folder = checked_model_folder(config.model.model_name_or_path, reader, eval_reader)

        from erniekit.models import paddlenlp_import
        from erniekit.models.store import adapters as lora
        from erniekit.models.store import loading as weights
        from erniekit.training import hardware

        run, idle = hardware.for_device(config.finetuning, reader.device)
        hardware.check_combination(run, distributed.world_size())
        if idle:
            say(
                f"The CPU computes in float32, unsharded, so these do not apply: {', '.join(idle)}."
            )
        digest = weights.model_digest(folder)
        if len(set(distributed.exchange(digest))) > 1:
            raise ConfigError(f"The nodes' copies of {folder} differ. Give each the same model.")
        resumed = resume(config, reader, digest)
        decoder = weights.load_decoder(folder, hardware.weight_dtype(run))
        if config.model.fine_tuning == "LoRA":
            lora.add_adapters(decoder, config.model, run.seed)
        paddlenlp_import.import_paddlenlp()

        from erniekit.training.run import Run

        prepared = Run(config, decoder, (reader, eval_reader), resumed, digest)
        if first:
            if run.overwrite_output_dir and not resumed:
                output.clear(config)
                if (export := output.output_folder(config) / "export").exists():
                    say(f"{export} is from the earlier run, and is left as it is.")
            output.record(config, reader.state_dict())
        prepared.train()


def open_reader(config: Config, split: str) -> BaseReader:
    return reader_class(config.finetuning.stage, config.data.reader).from_config(config, split)


def checked_model_folder(name: str, *readers: BaseReader | None) -> Path:
    """Refuse a model that cannot be trained on these readers before its weights are fetched."""
    shape = Architecture.read(hub.config_folder(name))
    for reader in readers:
        for source in reader.as_stream().plan.dataset.sources if reader is not None else ():
            if (largest := source.index.manifest["largest_id"]) >= shape.vocab_size:
                raise ConfigError(
                    f"{source.name} has the token id {largest}, and {name} has only "
                    f"{shape.vocab_size} embeddings. Its tokenizer and weights do not match."
                )
    return hub.model_folder(name)


def _note_settings(config: Config) -> None:
    run, ranks = config.finetuning, distributed.world_size()
    say(
        f"Tuning {config.model.model_name_or_path} ({run.stage}, {config.model.fine_tuning}) on "
        f"{import_paddle().get_device()}" + (f", {ranks} ranks" if ranks > 1 else "")
    )
    if config.inert_keys:
        say(f"These keys have no effect on results: {', '.join(config.inert_keys)}.")
    if run.stage == "DPO" and run.loss_type == "sigmoid" and run.normalize_logps is None:
        say("normalize_logps is off, as in TRL and PaddleFormers. ERNIEKit's default is true.")


def _note_data(config: Config, reader: BaseReader, eval_reader: BaseReader | None) -> None:
    plans = [own.as_stream().plan for own in (reader, eval_reader) if own is not None]
    sizes = [counted(sum(plan.quotas), "row") for plan in plans]
    say(f"Data: {sizes[0]} an epoch" + (f", {sizes[1]} for evaluation" if sizes[1:] else ""))
    datasets = [plan.dataset for plan in plans]
    for note in dict.fromkeys(note for dataset in datasets for _, note in dataset.notes()):
        say(note)
    if distributed.rank() == 0 and (path := output.write_skipped(config, datasets)):
        say(f"These rows are listed in {path}.")
