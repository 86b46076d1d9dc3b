"""A target that is ready to be asked. Its weights load last, after the prompts' checks."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from erniekit.cpu import freed_memory_kept
from erniekit.data.files.record import Record
from erniekit.data.pictures.stamps import OPENS
from erniekit.data.rows.conversation import Conversation
from erniekit.data.samples.questions import Asker, Question, question_of
from erniekit.data.samples.recipe import Recipe
from erniekit.data.text.vocabulary import as_list
from erniekit.device import take_device
from erniekit.errors import ConfigError, DataError
from erniekit.inference.rows import Row
from erniekit.inference.sampling import Sampling
from erniekit.memory import exhaustion
from erniekit.messages import excerpt
from erniekit.readers.base import recipe_of
from erniekit.readers.choice import reader_class
from erniekit.runs.targets import Target
from erniekit.runtime import Runtime

if TYPE_CHECKING:
    from erniekit.inference.batcher import Batcher
    from erniekit.models.store.files import ModelFiles

BATCH_SIZE = 32
#: The cache's limit is this many tokens for each row of the batch. Longer rows are fewer at once.
TOKENS_A_ROW = 2048


class Responder:
    def __init__(
        self, target: Target, system: str | None = None, *, reads_files: bool = False
    ) -> None:
        """`system` wins over the target's. With `reads_files`, its reader and columns apply."""
        self.model, self._run, config = target.model, target.config.finetuning, target.config
        #: What all of the rows had that it was tuned on.
        self.usual = target.prompting.get("usual", {})
        #: What a user should hear of the prompts.
        self.notes: list[str] = []
        data = (
            config.data
            if reads_files
            else dataclasses.replace(config.data, columns=(), image_root=None)
        )
        if system is None and not data.system and "system" in self.usual:
            system = self.usual["system"]
            self.notes.append(
                f"The default system prompt is the training rows': {excerpt(system)}"
                if system
                else "The training rows differed in their system prompts. --system gives one."
            )
        if switches := self.usual.get("switches"):
            variables = switches | dict(data.chat_template_kwargs)
            data = dataclasses.replace(data, chat_template_kwargs=tuple(variables.items()))
        if system is not None:
            data = dataclasses.replace(data, system=system or None)
        self.device = take_device(self._run.device)  # Before anything is fetched.
        self.runtime = Runtime.of(self._run, self.device)
        stage, own_reader = (self._run.stage, data.reader) if reads_files else ("SFT", None)
        reader = reader_class(stage, own_reader, config.model.base)
        self.recipe: Recipe = recipe_of(reader, config.model.base, data)
        self.asker, self.form = Asker(self.recipe, is_strict=reads_files), self.recipe.maker.replies

    @cached_property
    def _base(self) -> "ModelFiles":
        from erniekit.models.store.files import ModelFiles

        return ModelFiles(self.model.base)

    @cached_property
    def files(self) -> "ModelFiles":
        from erniekit.models.store.tuned import tuned_files

        return tuned_files(self._base, self.model.adapter, self.recipe.maker.tokenizer.rows_needed)

    def question(
        self, row: Any, *, answered: bool = True, most_pixels: float = math.inf
    ) -> Question:
        """For text, a list of messages, or a row of any known format.

        If it may be `answered`, an answer at its end is the reference, and no part of the prompt.
        """
        gallery = self.recipe.maker.gallery
        if gallery and gallery.finder.reads_outside:  # A file may have changed since last time.
            gallery.finder.forget()
        [parsed] = self.asker.parse(Record(1, {"prompt": row} if isinstance(row, str) else row))
        if (
            not answered
            and isinstance(parsed, Conversation)
            and parsed.messages[-1:]
            and parsed.messages[-1].role == "assistant"
        ):
            raise DataError(
                "The last message is the assistant's. End with the user's, or a tool's."
            )
        if gallery and isinstance(parsed, Conversation) and most_pixels < math.inf:
            gallery.finder.check_pixels(parsed.pictures, most_pixels)
        return question_of(parsed, self.recipe.maker)

    def row(self, question: Question, sampling: Sampling, number: int = 0) -> Row:
        ids, known = as_list(question.prompt), self.files.shape.vocab_size
        if (largest := max((one for one in ids if one < OPENS), default=0)) >= known:
            raise ConfigError(
                f"A prompt has the token id {largest}, and {self.files.name} has only {known} "
                "embeddings. Its tokenizer and weights do not match."
            )
        return Row(ids, sampling, self.form, number, question.tools, question.pictures)

    def load(self, batch_size: int, *, merges: bool = True, preempts: bool = False) -> "Batcher":
        files, size = self._base, self.files.shape.vocab_size
        from erniekit.inference.batcher import Batcher
        from erniekit.models.store.tuned import load_merged, load_tuned

        with exhaustion.of_a_whole_model(take_device(self.device)):
            model = (load_merged if merges else load_tuned)(
                files, self.model.adapter, self.runtime, size
            )
        return Batcher(model, batch_size, batch_size * TOKENS_A_ROW, preempts=preempts)

    @contextlib.contextmanager
    def computing(self, *, for_long: bool = False) -> Iterator[None]:
        """The context for a batcher's steps."""
        kept = (
            freed_memory_kept(for_long=for_long)
            if take_device(self.device) == "cpu"
            else contextlib.nullcontext()
        )
        explained = exhaustion.of_a_whole_model(self.device, "--batch-size or --max-new-tokens")
        with kept, explained, self.runtime.autocast():
            yield
