"""`Engine`, which generates answers. Paddle is imported only when the first one is made."""

import contextlib
import dataclasses
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from erniekit.checkpoint.resolve import ResolvedModel, resolve_model
from erniekit.config.runtime import Runtime
from erniekit.data.formats.conversation import Conversation
from erniekit.data.images.placeholders import OPENS
from erniekit.data.samples.preprocessor import Preprocessor
from erniekit.data.samples.prompts import Prompt, PromptParser, build_prompt
from erniekit.data.sources.records import Record
from erniekit.data.tokenization.replies import Reply
from erniekit.data.tokenization.vocabulary import as_list
from erniekit.device import import_paddle, take_device
from erniekit.device_memory import of_a_whole_model
from erniekit.distributed import ParallelDims
from erniekit.errors import ConfigError, DataError
from erniekit.inference.request import GenerationRequest, SamplingParams
from erniekit.readers.base import build_preprocessor, reader_class
from erniekit.utils.cpu import freed_memory_kept
from erniekit.utils.process import CRASH_SIGNALS, handlers_kept
from erniekit.utils.text import excerpt

if TYPE_CHECKING:
    from erniekit.checkpoint.model_files import ModelFiles
    from erniekit.inference.scheduler import Scheduler

BATCH_SIZE = 32
#: The cache's limit is this many tokens for each row of the batch. Longer rows are fewer at once.
TOKENS_A_ROW = 2048


class Responder:
    """A target that is ready to be asked. Its weights load last, after the prompts' checks."""

    def __init__(
        self, target: ResolvedModel, system: str | None = None, *, reads_files: bool = False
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
        self.runtime = Runtime.of(self._run, self.device, ParallelDims.from_env())
        stage, own_reader = (self._run.stage, data.reader) if reads_files else ("SFT", None)
        reader = reader_class(stage, own_reader, config.model.base)
        self.preprocessor: Preprocessor = build_preprocessor(reader, config.model.base, data)
        self.asker, self.form = (
            PromptParser(self.preprocessor, is_strict=reads_files),
            self.preprocessor.processor.reply_parser,
        )

    @cached_property
    def _base(self) -> "ModelFiles":
        from erniekit.checkpoint.model_files import ModelFiles

        return ModelFiles(self.model.base)

    @cached_property
    def files(self) -> "ModelFiles":
        from erniekit.checkpoint.tuned_model import tuned_files

        return tuned_files(
            self._base, self.model.adapter, self.preprocessor.processor.tokenizer.rows_needed
        )

    def question(self, row: Any, *, answered: bool = True, most_pixels: float = math.inf) -> Prompt:
        """For text, a list of messages, or a row of any known format.

        If it may be `answered`, an answer at its end is the reference, and no part of the prompt.
        """
        image_inputs = self.preprocessor.processor.image_inputs
        if (
            image_inputs and image_inputs.image_loader.reads_outside
        ):  # A file may have changed since last time.
            image_inputs.image_loader.forget()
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
        if image_inputs and isinstance(parsed, Conversation) and most_pixels < math.inf:
            image_inputs.image_loader.check_pixels(parsed.images, most_pixels)
        return build_prompt(parsed, self.preprocessor.processor)

    def row(self, question: Prompt, sampling: SamplingParams, number: int = 0) -> GenerationRequest:
        ids, known = as_list(question.prompt), self.files.shape.vocab_size
        if (largest := max((one for one in ids if one < OPENS), default=0)) >= known:
            raise ConfigError(
                f"A prompt has the token id {largest}, and {self.files.name} has only {known} "
                "embeddings. Its tokenizer and weights do not match."
            )
        return GenerationRequest(ids, sampling, self.form, number, question.tools, question.images)

    def load(self, batch_size: int, *, merges: bool = True, preempts: bool = False) -> "Scheduler":
        files, size = self._base, self.files.shape.vocab_size
        from erniekit.checkpoint.tuned_model import load_merged, load_tuned
        from erniekit.inference.scheduler import Scheduler

        with of_a_whole_model(take_device(self.device)):
            model = (load_merged if merges else load_tuned)(
                files, self.model.adapter, self.runtime, size
            )
        return Scheduler(model, batch_size, batch_size * TOKENS_A_ROW, preempts=preempts)

    @contextlib.contextmanager
    def computing(self, *, for_long: bool = False) -> Iterator[None]:
        """The context for a batcher's steps."""
        kept = (
            freed_memory_kept(for_long=for_long)
            if take_device(self.device) == "cpu"
            else contextlib.nullcontext()
        )
        explained = of_a_whole_model(self.device, "--batch-size or --max-new-tokens")
        with kept, explained, self.runtime.autocast():
            yield


# WAS-MODULE-DOC `erniekit.Engine`. Importing it costs nothing: Paddle comes with the first one
# that is made.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answer(Reply):
    #: `stop`, or `length` at `max_new_tokens`.
    finish_reason: str
    #: Without the token that ended it.
    token_ids: list[int]


class Engine:
    """A model that answers many prompts at once. Threads may share it, and then share its batch.

    `target` is a run's folder, a checkpoint, an adapter, a model or a YAML config. `settings` are
    YAML keys, such as `compute_type`, `system` or `chat_template`.
    """

    def __init__(
        self,
        target: str | os.PathLike[str],
        *,
        device: str | None = None,
        batch_size: int = BATCH_SIZE,
        merge_adapter: bool = True,
        **settings: Any,
    ) -> None:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ConfigError(f"batch_size: {batch_size!r} is not a whole number from 1.")
        name, overrides = (
            os.fspath(target),
            [*settings.items(), *[("device", device)] * bool(device)],
        )
        is_config = name.lower().endswith((".yaml", ".yml"))
        found = (
            resolve_model(None, name, overrides)
            if is_config
            else resolve_model(name, None, overrides)
        )
        with handlers_kept(CRASH_SIGNALS):
            import_paddle()
        self._responder = Responder(found, settings.get("system"))
        self._batcher = self._responder.load(batch_size, merges=merge_adapter)
        self._turn = threading.Lock()

    def generate(self, prompts: Iterable[Any], **sampling: Any) -> list[Answer]:
        """An answer for each prompt: a text, a list of messages, or a row of any known format.

        A row's images may also be files' bytes or Pillow images.
        `sampling` takes `max_new_tokens`, `temperature`, `top_p`, `top_k`, `seed` and `stop`.
        """
        if isinstance(prompts, str | Mapping):
            raise TypeError("generate takes a list of prompts, as in generate([prompt]).")
        rows = self._rows(prompts, SamplingParams(**sampling))
        with self._responder.computing(), self._in_the_batch(rows):
            for row in rows:
                while not row.finish_reason:
                    with self._turn:
                        self._batcher.step()
        return [
            Answer(
                **vars(row.reply()),
                finish_reason=str(row.finish_reason),
                token_ids=row.ids[row.prompt_length :].tolist(),
            )
            for row in rows
        ]

    def stream(self, prompt: Any, **sampling: Any) -> Iterator[str]:
        """One answer's `text`, in pieces as they come."""
        [row], shown = self._rows([prompt], SamplingParams(**sampling)), 0
        with self._in_the_batch([row]):
            is_last = False
            while not is_last:
                # The caller's own code runs between the pieces, so nothing is held over them.
                with self._turn, self._responder.computing():
                    self._batcher.step()
                    text, is_last = row.reply().text, bool(row.finish_reason)
                if text[shown:]:
                    yield text[shown:]
                    shown = len(text)

    def _rows(self, prompts: Iterable[Any], sampling: SamplingParams) -> list[GenerationRequest]:
        rows = []
        for number, prompt in enumerate(prompts):
            try:
                with self._turn:
                    question = self._responder.question(prompt)
            except DataError as error:
                raise DataError(f"Prompt {number + 1}: {error}") from None
            rows.append(self._responder.row(question, sampling, number))
        return rows

    @contextlib.contextmanager
    def _in_the_batch(self, rows: list[GenerationRequest]) -> Iterator[None]:
        try:
            with self._turn:
                for row in rows:
                    self._batcher.add(row)
            yield
        finally:
            with self._turn:
                for row in rows:
                    self._batcher.remove(row)
