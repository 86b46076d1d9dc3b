"""The reader that all others extend: sources in, batches on a device out."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from erniekit import distributed
from erniekit.config import Config, DataArguments, FinetuningArguments
from erniekit.data.batches.feed import Feed, Geometry, Position, Step, changes
from erniekit.data.batches.forest import Forest, dense_mask
from erniekit.data.batches.plan import Plan
from erniekit.data.files.sources import Source, configured_sources, given_sources
from erniekit.data.index.dataset import Dataset
from erniekit.data.index.tables import REJECTS
from erniekit.data.rows import parsers
from erniekit.data.rows.recognition import check_column_settings
from erniekit.data.samples.recipe import Recipe, code_fingerprint
from erniekit.data.samples.sampling import Parsed, SampleMaker
from erniekit.data.text.template import ChatTemplate
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.device import import_paddle, select_device
from erniekit.errors import ConfigError, DataError
from erniekit.messages import some_of

PathLike = str | os.PathLike[str]
Reader = TypeVar("Reader", bound="BaseReader")

_log = logging.getLogger("erniekit.readers")
_DATA_OPTIONS = (
    *("max_seq_len", "packing", "share_prefixes", "shuffle", "on_error", "too_long"),
    *("chat_template", "cache_dir", "train_turns", "mix_strategy", "columns", "encoding"),
    "eval_split",
)


class BaseReader:
    """Iterates over one epoch of batches, or what is left of it.

    For a format of your own, subclass a reader and override `parse`. Arguments that are also
    YAML keys mean what docs/settings.md says; docs/readers.md has the others.
    """

    #: What a record of a known format becomes.
    _parse_known: ClassVar[Any] = staticmethod(parsers.parse_conversation)
    _uses_template: ClassVar[bool] = True

    def __init__(
        self,
        sources: PathLike | Source | Sequence[PathLike | Source],
        tokenizer: PathLike,
        *,
        max_seq_len: int = 2048,
        batch_size: int = 1,
        packing: bool = True,
        share_prefixes: bool = True,
        shuffle: bool = True,
        seed: int = 0,
        on_error: str = "raise",
        too_long: str = "trim",
        chat_template: PathLike | None = None,
        cache_dir: PathLike | None = None,
        train_turns: str = "all",
        mix_strategy: str = "random",
        columns: Mapping[str, str] | None = None,
        encoding: str = "utf-8",
        eval_split: float = 0.0,
        split: str = "train",
        rank: int | None = None,
        world_size: int | None = None,
        gradient_accumulation_steps: int = 1,
        mask: str = "flashmask",
        device: str = "auto",
    ) -> None:
        self.place = select_device(device)
        self.device: str = import_paddle().get_device()
        if mask not in ("flashmask", "dense"):
            raise ConfigError(f"mask: {mask!r} is not one of flashmask, dense.")
        self._mask = mask
        settings = DataArguments(
            max_seq_len=max_seq_len,
            packing=packing,
            share_prefixes=share_prefixes,
            shuffle=shuffle,
            on_error=on_error,
            too_long=too_long,
            chat_template=chat_template and os.fspath(chat_template),
            cache_dir=cache_dir and os.fspath(cache_dir),
            train_turns=train_turns,
            mix_strategy=mix_strategy,
            columns=columns or (),
            encoding=encoding,
            eval_split=eval_split,
        )
        run = FinetuningArguments(
            seed=seed,
            batch_size=batch_size,
            gradient_accumulation_steps=gradient_accumulation_steps,
        )
        geometry = Geometry.of(
            run,
            distributed.rank() if rank is None else rank,
            distributed.world_size() if world_size is None else world_size,
        )
        recipe = recipe_of(type(self), tokenizer, settings)
        dataset = Dataset.open(given_sources(sources), recipe, split)
        dataset.enforce_policies()
        self._feed = Feed(Plan(dataset, seed=run.seed, split=split), geometry)
        self._step: Step | None = None
        self._restored = self._exhausted = False
        if rank is None and world_size is None:
            _agree(self._feed.state())
        if geometry.rank == 0:
            for source, note in dataset.notes():
                _log.warning("%s Listed in %s", note, source.index.folder / REJECTS)

    @classmethod
    def from_config(
        cls: type[Reader], config: Config, split: str = "train", **options: Any
    ) -> Reader:
        """The reader of a config's `train` or `eval` data. `options` replace any argument."""
        run = config.finetuning
        world_size = options.get("world_size") or distributed.world_size()
        accumulation = Geometry.of(run, 0, world_size).accumulation if split == "train" else 1
        arguments = {
            **{name: getattr(config.data, name) for name in _DATA_OPTIONS},
            "tokenizer": config.model.model_name_or_path,
            "batch_size": run.batch_size,
            "gradient_accumulation_steps": accumulation,
            "seed": run.seed,
            "split": split,
            "device": run.device,
        }
        return cls(configured_sources(config.data, split), **arguments | options)

    @classmethod
    def parse(cls, record: Any) -> Any:
        """Turn one record of a file into what is trained.

        An override returns a record of any known format, such as `{"messages": [...]}`, or what
        `super().parse` makes of one. None leaves the record out; DataError marks it as faulty.
        """
        return cls._parse_known(record)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._exhausted:
            self.set_epoch(self._feed.position.epoch)
        self._restored = False
        for batch in self._feed.consume(self._feed.batches(self._feed.position)):
            self._step = batch.step
            # Set before the last batch goes out: a loop that stops on it never comes back here.
            self._exhausted = batch.step.ends_epoch and not batch.position.packs_into_step
            yield self._tensors(batch.forest)
        self._exhausted = True

    def __len__(self) -> int:
        """Batches in the whole of the current epoch. The same on every rank."""
        return self._feed.step_count(self._feed.position.epoch) * self._feed.geometry.accumulation

    @property
    def step_tokens(self) -> int:
        """Trained tokens in the current step, over all ranks: the divisor of its loss."""
        position = self._feed.position
        first = position.packs - position.packs_into_step
        step = self._step or next(self._feed.steps(position.epoch, first), None)
        return step.counts["tokens"] if step else 0

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Right after a restore, the restored one keeps its place."""
        if epoch < 0:
            raise ConfigError(f"The epoch is {epoch}. Epochs count from 0.")
        if not (self._restored and epoch == self._feed.position.epoch):
            self._feed.position = Position(epoch)
            self._step, self._restored, self._exhausted = None, False, False

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, as JSON values, for any number of ranks."""
        return self._feed.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._feed.restore(state)
        self._step, self._restored, self._exhausted = None, True, False

    def _arrays(self, forest: Forest) -> dict[str, Any]:
        arrays: dict[str, Any] = {
            "input_ids": forest.input_ids,
            "position_ids": forest.position_ids,
            "labels": forest.labels,
        }
        if self._mask == "dense":
            return arrays | {"attention_mask": dense_mask(forest.visible_until)}
        return arrays | {"attn_mask_startend_row_indices": forest.visible_until[:, None, :, None]}

    def _tensors(self, forest: Forest) -> dict[str, Any]:
        paddle = import_paddle()
        arrays = self._arrays(forest)
        return {key: paddle.to_tensor(array, place=self.place) for key, array in arrays.items()}


def feed_of(reader: BaseReader) -> Feed:
    """For the trainer, which needs to know more about a step than a user's loop does."""
    return reader._feed


def tensors_of(reader: BaseReader, forest: Forest) -> dict[str, Any]:
    return reader._tensors(forest)


def recipe_of(reader: type[BaseReader], tokenizer: PathLike, settings: DataArguments) -> Recipe:
    """How a reader class makes samples. Needs no Paddle, so the data verbs can use it."""
    check_column_settings(settings.columns)
    vocabulary = Tokenizer(tokenizer)
    template = ChatTemplate(vocabulary, settings.chat_template) if reader._uses_template else None
    own_classes = [c for c in reader.__mro__[:-1] if not c.__module__.startswith("erniekit.")]
    overridden = any("parse" in vars(own) for own in own_classes)
    if overridden and not isinstance(
        next(vars(own)["parse"] for own in own_classes if "parse" in vars(own)),
        classmethod | staticmethod,
    ):
        raise ConfigError(f"{reader.__name__}.parse must be a class method: add @classmethod.")

    def parse(record: Any) -> Parsed | None:
        parsed = reader.parse(record)
        return parsed if isinstance(parsed, Parsed | None) else reader._parse_known(parsed)

    return Recipe(
        settings=settings,
        maker=SampleMaker(vocabulary, template, settings),
        parse=parse,
        parser_fingerprint=reader._parse_known.__name__
        + code_fingerprint(own_classes) * overridden,
        knows_fields=not overridden,
    )


def _agree(state: dict[str, Any]) -> None:
    """Ranks with different plans would train some rows twice and others never."""
    states = distributed.exchange(state)
    others = [
        n for n, other in enumerate(states) if other["fingerprint"] != states[0]["fingerprint"]
    ]
    if others:
        raise DataError(
            f"Rank 0 and rank {some_of(map(str, others))} differ in "
            f"{', '.join(changes(states[0], states[others[0]]))}. "
            "Give every node the same files and settings."
        )
