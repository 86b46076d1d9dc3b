"""`BaseReader`, which all readers extend, and the choice of a reader class for a config."""

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar

import numpy as np
from typing_extensions import Unpack

from erniekit import hub, registry
from erniekit.config import Config, DataArguments
from erniekit.data.batching.forest import dense_mask, depths_under
from erniekit.data.batching.loader import BatchLayout, BatchLoader, PlannedBatch, Position, Step
from erniekit.data.batching.plan import Plan
from erniekit.data.batching.state import check_ranks_agree
from erniekit.data.formats import parsers
from erniekit.data.images.processor import Decoding, has_vision_encoder, start_decoding
from erniekit.data.index.dataset import Dataset, data_warnings
from erniekit.data.index.format import REJECTS
from erniekit.data.inspection import TokenDecoder, pack_texts
from erniekit.data.samples.preprocessor import CustomParser, Preprocessor, Task
from erniekit.data.sources.discovery import configured_sources, given_sources, is_named
from erniekit.device import import_paddle, select_device
from erniekit.distributed import ParallelDims
from erniekit.errors import ConfigError
from erniekit.readers import dataloader
from erniekit.readers.fingerprint import code_fingerprint
from erniekit.readers.options import (
    ReaderOptions,
    ReaderSettings,
    Sources,
    TokenizerLike,
    keywords_among,
    shows_options,
    tokenizer_name,
)
from erniekit.utils.text import counted, printable, some_of
from erniekit.utils.user_code import member_of

# WAS-MODULE-DOC Users' own readers: loading one from a file, and finding its `parse`.


def load_class(setting: str, base: type) -> Any:
    """The subclass of `base` that `file.py:Class` names."""
    reader = member_of("reader", setting, "Class")
    if not (isinstance(reader, type) and issubclass(reader, base)):
        file, _, name = setting.rpartition(":")
        raise ConfigError(f"reader: {file} has no subclass of an erniekit reader named '{name}'.")
    return reader


def find_custom_parser(reader: Any, additions: list[type]) -> CustomParser | None:
    """The reader's `parse`, if one of these classes of it overrides that."""
    parse = next((vars(own)["parse"] for own in additions if "parse" in vars(own)), None)
    if parse is None:
        return None
    if not isinstance(parse, classmethod | staticmethod):
        raise ConfigError(f"{reader.__name__}.parse must be a class method: add @classmethod.")
    return CustomParser(reader.parse, code_fingerprint(additions))


# WAS-MODULE-DOC The reader that all others extend: the device, the geometry, iteration and state.


Reader = TypeVar("Reader", bound="BaseReader")

CONVERSATIONS = Task(name="parse_conversation", parse=parsers.parse_conversation)

_log = logging.getLogger("erniekit.readers")
_shared_preprocessors: ContextVar[dict[Any, Preprocessor]] = ContextVar("shared recipes")


class BaseReader(dataloader.Loadable):
    """Iterates over one epoch of batches, or what is left of it.

    For a format of your own, subclass a reader and override `parse`. Arguments that are also
    YAML keys mean what docs/settings.md says; docs/readers.md has the others.
    """

    #: What its rows mean. Each reader of ours has its own; this serves users' direct subclasses.
    _row_task: ClassVar[Task] = CONVERSATIONS

    @shows_options
    def __init__(
        self,
        sources: Sources,
        tokenizer: TokenizerLike,
        *,
        device: str = "auto",
        **options: Unpack[ReaderOptions],
    ) -> None:
        self.place = select_device(device)
        self.device: str = import_paddle().get_device()
        dataloader.become_a_dataset(BaseReader)
        self._maker_process = os.getpid()
        settings = ReaderSettings.of(options)
        preprocessor = build_preprocessor(type(self), tokenizer, settings.data)
        dataset = Dataset.open(given_sources(sources), preprocessor, settings.split)
        dataset.enforce_policies()
        plan = Plan(
            dataset,
            seed=settings.seed,
            split=settings.split,
            samples_per_step=settings.samples_per_step,
        )
        self._loader = BatchLoader(plan, settings.batch_layout)
        self._dense_mask = settings.dense_mask
        self._step: Step | None = None
        self._gives_step_info = settings.step_info
        self._restored = self._exhausted = self._was_moved_by_wrapper = False
        self._shared = dataloader.SharedState()
        self._shared.set_start(self._loader.position, plan.version)
        if settings.on_every_rank:
            check_ranks_agree(self._loader.state(), settings.dims)
        if settings.batch_layout.rank == 0:
            for source, note in dataset.notes():
                _log.warning("%s Listed in %s", note, source.index.folder / REJECTS)
            for remark in data_warnings([dataset]):
                _log.warning("%s", remark)

    @classmethod
    def from_config(
        cls: type[Reader], config: Config, split: str = "train", **options: Any
    ) -> Reader:
        """The reader of a config's `train` or `eval` data. `options` replace any argument."""
        run = config.finetuning
        arguments = {
            "sources": configured_sources(config.data, split),
            "tokenizer": tokenizer_name(config.model),
            "device": run.device,
            "split": split,
            **keywords_among(config.data),
            **keywords_among(run),
            "batch_size": run.batch_size or 1,
            "gradient_accumulation_steps": 1,
            **options,
        }
        if split == "train" and "gradient_accumulation_steps" not in options:
            run = dataclasses.replace(run, batch_size=arguments["batch_size"])
            ranks = options.get("world_size") or ParallelDims.from_env().dp_size
            arguments["gradient_accumulation_steps"] = BatchLayout.of(run, 0, ranks).accumulation
        return chosen_class(cls, config.data.reader)(arguments.pop("sources"), **arguments)

    @classmethod
    def parse(cls, record: Any) -> Any:
        """Turn one record of a file into what is trained.

        An override returns a record of any known format, such as `{"messages": [...]}`, or what
        `super().parse` makes of one, or a list of several. None leaves the record out; DataError
        marks it as faulty.
        """
        return cls._row_task.read(record)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        dataloader.check_no_axis_is_added(self)
        return self._batches()

    def _batches(self) -> Iterator[dict[str, Any]]:
        worker, in_loader = dataloader.worker(), dataloader.fetcher() is not None
        self._go_to_the_start(worker.id if worker else 0, in_loader=in_loader)
        paddle, batches, place = (
            import_paddle(),
            self._loader.batches(self._loader.position),
            self.place,
        )
        if worker:
            place = paddle.CPUPlace()  # A forked process cannot use a card. The loader uploads.
            if os.getpid() != self._maker_process:
                batches = itertools.islice(batches, worker.id, None, worker.num_workers)
        for batch, (arrays, decoding) in self._loader.consume(batches, self._prepare):
            if views := [placed.view for placed in batch.forest.images]:
                patches = [decoding[view.key].result() for view in views]
                arrays |= views[0].processor.batch_arrays(views, patches)
            self._step = batch.step
            # Set before the last batch goes out: a loop that stops on it never comes back here.
            self._exhausted = batch.step.ends_epoch and not batch.position.packs_into_step
            if not in_loader:
                self._share_position()
            tensors = {key: paddle.to_tensor(array, place=place) for key, array in arrays.items()}
            yield dataloader.kept_until_sent(tensors) if worker else tensors
        self._exhausted = True
        if in_loader:
            self._shared.finish_pass(worker.id if worker else 0)
        else:
            self._share_position()

    def _go_to_the_start(self, worker: int, *, in_loader: bool) -> None:
        """What a loader has read ahead may never have reached the loop, so that does not count."""
        if (in_loader or self._shared.is_read_ahead) and not self._was_moved_by_wrapper:
            self._loader.position, version = self._shared.start(worker)
            self._loader.plan, self._step = self._loader.plan.in_version(version), None
        elif self._exhausted:
            self._loader.position, self._step = Position(self._loader.position.epoch), None
        self._restored = self._exhausted = self._was_moved_by_wrapper = False
        if in_loader:
            self._shared.begin_pass()

    def _share_position(self) -> None:
        """Make the current position the start of a DataLoader's next pass.

        A dataset that wraps this reader may call `set_epoch` during a pass, in a worker. That
        holds for this pass and this process alone, so it is not shared.
        """
        self._was_moved_by_wrapper = dataloader.fetcher() is not None
        if not self._was_moved_by_wrapper:
            epoch, *_ = position = self._loader.position
            start = Position(epoch) if self._exhausted else position
            self._shared.set_start(start, self._loader.plan.version)

    def _check_follows_the_loop(self, asked: str, instead: str) -> None:
        if self._shared.is_read_ahead and not dataloader.fetcher():
            raise ConfigError(
                f"A DataLoader reads ahead, so the reader's {asked} is not that of your batch. "
                f"Construct the reader with step_info=True, and use {instead}."
            )

    def __len__(self) -> int:
        """Batches in the whole of the current epoch. The same on every rank."""
        return self._loader.batch_count(self._loader.position.epoch)

    def __repr__(self) -> str:
        if not hasattr(self, "_loader"):
            return super().__repr__()
        plan, (epoch, packs, _) = self._loader.plan, self._loader.position
        return (
            f"<{type(self).__name__}: {counted(sum(plan.quotas), 'row')} an epoch from "
            f"{some_of((source.name for source in plan.dataset.sources), 3)}, in batches of "
            f"{self._loader.batch_layout.batch_size} x {plan.settings.max_seq_len} "
            f"on {self.device}, "
            f"at epoch {epoch}, pack {packs}>"
        )

    def as_text(self, batch: Mapping[str, Any]) -> str:
        """A batch for reading, with its trained text in ⟦these brackets⟧."""
        dataset = self._loader.dataset
        arrays = {key: batch[key].numpy() for key in ("input_ids", "position_ids", "labels")}
        if arrays["position_ids"].ndim > 2:
            mask = batch["attention_mask" if self._dense_mask else "attn_mask_startend_row_indices"]
            arrays["position_ids"] = depths_under(mask.numpy())
        pad_id = dataset.sources[0].index.manifest["pad_id"]
        return printable("\n".join(pack_texts(arrays, TokenDecoder(dataset.processor), pad_id)))

    @property
    def step_tokens(self) -> int:
        """Trained tokens in the current step, over all ranks: the divisor of its loss."""
        self._check_follows_the_loop("step_tokens", 'batch["step_tokens"]')
        position = self._loader.position
        first = position.packs - position.packs_into_step
        step = self._step or next(self._loader.steps(position.epoch, first), None)
        return step.counts["tokens"] if step else 0

    @property
    def ends_step(self) -> bool:
        """Whether the batch that was handed out last is its step's last, so the update is due."""
        self._check_follows_the_loop("ends_step", 'batch["ends_step"]')
        return self._step is not None and not self._loader.position.packs_into_step

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Right after a restore, the restored one keeps its place."""
        if epoch < 0:
            raise ConfigError(f"The epoch is {epoch}. Epochs count from 0.")
        # A worker has used up the restored place in its own copy of the reader.
        is_restored = self._restored and (not self._shared.is_read_ahead or dataloader.fetcher())
        if not (is_restored and epoch == self._loader.position.epoch):
            self._loader.position = Position(epoch)
            self._step, self._restored, self._exhausted = None, False, False
        self._share_position()

    def state_dict(self, after: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The place after the last batch handed out, as JSON values, for any number of ranks.

        With `step_info`, `after` may be any batch, such as the one that a DataLoader gave last.
        """
        if after is None:
            self._check_follows_the_loop("state_dict()", "state_dict(after=batch)")
            return self._loader.state()
        if "reader_position" not in after:
            raise ConfigError("state_dict(after=batch) needs a reader with step_info=True.")
        return self._loader.state(Position(*after["reader_position"].tolist()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if warning := self._loader.restore(state):
            _log.warning("%s", warning)
        self._step, self._restored, self._exhausted = None, True, False
        self._share_position()

    def as_stream(self) -> BatchLoader:
        """What `train` runs on: the same batches and position, before they become tensors.

        The object is the trainer's business, and its members may change between releases.
        """
        return self._loader

    def _prepare(self, batch: PlannedBatch) -> tuple[dict[str, Any], Decoding]:
        return self._arrays(batch), start_decoding(one.view for one in batch.forest.images)

    def _arrays(self, batch: PlannedBatch) -> dict[str, Any]:
        forest = batch.forest
        arrays: dict[str, Any] = {
            "input_ids": forest.input_ids,
            "position_ids": forest.position_ids
            if forest.spatial_ids is None
            else forest.spatial_ids,
            "labels": forest.labels,
        }
        if self._dense_mask:
            arrays["attention_mask"] = dense_mask(forest.visible_until)
        else:
            arrays["attn_mask_startend_row_indices"] = forest.visible_until[:, None, :, None]
        if self._gives_step_info:
            arrays["step_tokens"] = np.array(batch.step.counts["tokens"], np.int64)
            arrays["ends_step"] = np.array(not batch.position.packs_into_step)
            arrays["reader_position"] = np.array(batch.position, np.int64)
        return arrays | {
            key: getattr(forest, name) for key, name in self._row_task.batch_keys.items()
        }


def build_preprocessor(
    reader: type[BaseReader], tokenizer: TokenizerLike, settings: DataArguments
) -> Preprocessor:
    """How a reader class makes samples. Needs no Paddle, so the data verbs can use it."""
    # Whatever module it is in, a class is more than its task once it has a `parse` or no task.
    additions = [
        own
        for own in reader.__mro__[:-1]
        if own not in BaseReader.__mro__ and ("parse" in vars(own) or "_row_task" not in vars(own))
    ]
    preprocessors, key = (
        _shared_preprocessors.get({}),
        (reader, str(tokenizer) if is_named(tokenizer) else id(tokenizer), settings),
    )
    if key not in preprocessors:
        parser = find_custom_parser(reader, additions)
        preprocessors[key] = Preprocessor.of(reader._row_task, tokenizer, settings, parser)
    return preprocessors[key]


@contextlib.contextmanager
def sharing_preprocessors() -> Iterator[None]:
    """Readers that are made together load one tokenizer. Later ones look at its files afresh."""
    token = _shared_preprocessors.set({})
    try:
        yield
    finally:
        _shared_preprocessors.reset(token)


def chosen_class(asked: type[Reader], setting: str | None) -> type[Reader]:
    """The class that the `reader` setting names, unless the caller asked for one of their own."""
    if setting is None or "_row_task" not in vars(asked):
        return asked
    reader = load_class(setting, BaseReader)
    if asked is not BaseReader and reader._row_task.batch_keys != asked._row_task.batch_keys:
        raise ConfigError(
            f"reader: {setting} gives other batches than {asked.__name__}, so it does not fit "
            "this stage. A subclass of DPOReader goes only with stage: DPO, and one of "
            "KTOReader only with KTO."
        )
    return reader


def reader_class(stage: str, own_reader: str | None, model: str) -> type[BaseReader]:
    """The reader class of a stage."""
    reader, _, for_vision = registry.STAGES[stage]
    if for_vision and not own_reader and has_vision_encoder(hub.tokenizer_folder(model)):
        reader = for_vision
    return chosen_class(registry.load(reader), own_reader)
