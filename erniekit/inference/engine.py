"""`Engine`, which generates for `predict`, `chat`, `serve`, evaluation and users' own programs.

It turns prompts into requests, checks them against its limits, and drives the `Scheduler`.
Importing this module does not import Paddle.
"""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from erniekit.config import DataArguments
from erniekit.config.runtime import Runtime
from erniekit.data.formats.conversation import Conversation
from erniekit.data.formats.parsers import parse_conversation, parse_document
from erniekit.data.images.placeholders import FIRST_HASH_TOKEN
from erniekit.data.processor import Processor
from erniekit.data.samples.preprocessor import Preprocessor, Task
from erniekit.data.samples.prompts import Prompt, PromptParser, build_prompt
from erniekit.data.sources.records import Record
from erniekit.data.tokenization.replies import Reply
from erniekit.data.tokenization.vocabulary import ID_BYTES, as_list
from erniekit.device import prepare_device
from erniekit.device_memory import explain_whole_model_oom
from erniekit.errors import ConfigError, DataError
from erniekit.inference.request import GenerationRequest, SamplingParams
from erniekit.inference.targets import ModelLoader, PathLike, Target
from erniekit.utils.cpu import freed_memory_kept

if TYPE_CHECKING:
    from erniekit.inference.scheduler import Scheduler
    from erniekit.models.model import Model

BATCH_SIZE = 32
#: By default the KV cache has this many tokens for each request of a full batch.
CACHE_TOKENS_PER_REQUEST = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """How an engine batches, and which prompts it refuses."""

    #: The most requests that are generated at once. Long ones are fewer, to fit the KV cache.
    batch_size: int = BATCH_SIZE
    #: The KV cache's size. By default it follows from `batch_size`.
    cache_tokens: int | None = None
    #: For requests of different clients, of which none may hold up the others. See `Scheduler`.
    preempts: bool = False
    #: The most tokens of a prompt and its answer. By default the model's context or `max_seq_len`,
    #: whichever is larger, and no limit for a model that was loaded already.
    max_model_len: float | None = None
    #: The most pixels in the data URIs of one prompt.
    max_pixels: float = math.inf
    #: False where prompts come from untrusted clients. The processor then reads no path and no URL.
    allow_local_images: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.batch_size, int) or self.batch_size < 1:
            raise ConfigError(f"batch_size: {self.batch_size!r} is not a whole number from 1.")


class PromptTooLong(DataError):
    """A prompt that leaves no room for its answer in the model's context."""

    def __init__(self, length: int, limit: float) -> None:
        super().__init__(length, limit)
        self.length, self.limit = length, limit

    def __str__(self) -> str:
        return (
            f"The prompt has {self.length:,} tokens, and the model reads {self.limit:,.0f}. "
            "Shorten it."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answer(Reply):
    """A finished reply, with its tokens and the reason why it ended."""

    #: `stop`, or `length` at `max_new_tokens`.
    finish_reason: str
    #: Without the token that ended it.
    token_ids: list[int]

    @classmethod
    def from_request(cls, request: GenerationRequest) -> "Answer":
        token_ids = request.ids[request.prompt_length :].tolist()
        reply = vars(request.reply())
        return cls(**reply, finish_reason=str(request.finish_reason), token_ids=token_ids)


class Engine:
    """Generates answers with continuous batching. Threads may share it, and then share its batch.

    `target` is a run's folder, a checkpoint, an adapter, a model or a YAML config. `settings` are
    YAML keys, such as `compute_type`, `system` or `chat_template`.

    `generate` and `stream` do all the work. A caller with a loop of its own uses `encode` and
    `build_request`, and then either `run`, or `submit`, `step` and `abort`, within `computing`.
    """

    _scheduler: "Scheduler"

    def __init__(
        self,
        target: PathLike,
        *,
        device: str | None = None,
        batch_size: int = BATCH_SIZE,
        merge_adapter: bool = True,
        **settings: Any,
    ) -> None:
        config = EngineConfig(batch_size=batch_size)
        if device:
            settings["device"] = device
        loader = ModelLoader(Target.from_path(target, settings))
        self._set_up(loader.processor, loader.runtime, config, loader)
        self.load(merge_adapter=merge_adapter)

    @classmethod
    def from_loader(cls, loader: ModelLoader, config: EngineConfig) -> "Engine":
        """Make an engine without weights. It can encode and check prompts before `load`."""
        engine = cls.__new__(cls)
        engine._set_up(loader.processor, loader.runtime, config, loader)
        return engine

    @classmethod
    def from_model(
        cls,
        model: "Model",
        processor: Processor,
        runtime: Runtime,
        config: EngineConfig | None = None,
    ) -> "Engine":
        """Generate with a loaded model, which this puts in eval mode.

        The KV cache is valid for the current weights only, so make a new engine after they change.
        """
        engine = cls.__new__(cls)
        engine._set_up(processor, runtime, config or EngineConfig(), None)
        engine._start(model)
        return engine

    def load(self, *, merge_adapter: bool = True) -> None:
        """Load the weights of an engine that `from_loader` made."""
        assert self._loader
        self._start(self._loader.load(merge_adapter=merge_adapter))

    def generate(self, prompts: Iterable[Any], **sampling: Any) -> list[Answer]:
        """Answer each prompt: a text, a list of messages, or a row of any known format.

        A row's images may also be files' bytes or Pillow images.
        `sampling` takes `max_new_tokens`, `temperature`, `top_p`, `top_k`, `seed` and `stop`.
        A faulty prompt, or one beyond the model's context, raises DataError before any is answered.
        """
        if isinstance(prompts, str | Mapping):
            raise TypeError("generate takes a list of prompts, as in generate([prompt]).")
        requests = self._build_requests(prompts, SamplingParams(**sampling))
        with self.computing(), self.submitted(requests):
            for request in requests:
                while not request.finish_reason:
                    self.step()
        return [Answer.from_request(request) for request in requests]

    def stream(self, prompt: Any, **sampling: Any) -> Iterator[str]:
        """Yield one answer's `text` in pieces, as they are generated."""
        [request] = self._build_requests([prompt], SamplingParams(**sampling))
        with self.submitted([request]):
            shown, is_last = 0, False
            while not is_last:
                # The caller's code runs between the pieces, so nothing is held over a yield.
                with self._lock, self.computing():
                    self.step()
                    text, is_last = request.reply().text, bool(request.finish_reason)
                if text[shown:]:
                    yield text[shown:]
                    shown = len(text)

    def encode(self, row: Any, *, allow_reference: bool = True) -> Prompt:
        """Tokenize a text, a list of messages, or a row of any known format.

        An assistant's message at its end is the reference, and no part of the prompt. Without
        `allow_reference` it is an error.
        """
        image_inputs = self.processor.image_inputs
        if image_inputs and self.config.allow_local_images:
            image_inputs.image_loader.forget()  # A file may have changed since the last prompt.
        [parsed] = self._parser.parse(Record(1, {"prompt": row} if isinstance(row, str) else row))
        if isinstance(parsed, Conversation):
            if not allow_reference and parsed.messages and parsed.messages[-1].role == "assistant":
                raise DataError(
                    "The last message is the assistant's. End with the user's, or a tool's."
                )
            if image_inputs and self.config.max_pixels < math.inf:
                image_inputs.image_loader.check_pixels(parsed.images, self.config.max_pixels)
        return build_prompt(parsed, self.processor)

    def check_length(self, prompt: Prompt, new_tokens: int = 1) -> int:
        """Return the prompt's length. Raise PromptTooLong if `new_tokens` do not fit after it."""
        length = len(prompt.token_ids) // ID_BYTES
        if length + new_tokens > self.max_model_len:
            raise PromptTooLong(length, self.max_model_len)
        return length

    def build_request(
        self, prompt: Prompt, sampling: SamplingParams, number: int = 0
    ) -> GenerationRequest:
        """Make the request for a prompt, once the weights are loaded. Call `check_length` first."""
        ids = as_list(prompt.token_ids)
        # Ids from FIRST_HASH_TOKEN upwards are images' hash tokens, which the model never sees.
        largest = max((token for token in ids if token < FIRST_HASH_TOKEN), default=0)
        if largest >= self._vocab_size:
            raise ConfigError(
                f"A prompt has the token id {largest}, and the model has only {self._vocab_size} "
                f"embeddings. Its weights and the tokenizer of {self.processor.tokenizer.name} do "
                "not match."
            )
        reply_parser = self.processor.reply_parser
        return GenerationRequest(ids, sampling, reply_parser, number, prompt.tools, prompt.images)

    def submit(self, request: GenerationRequest) -> None:
        """Queue a request. It joins the batch in a later `step`."""
        with self._lock:
            self._scheduler.add(request)

    def step(self) -> list[GenerationRequest]:
        """Run one forward pass, and return the requests that got a token."""
        with self._lock:
            return self._scheduler.step()

    def abort(self, request: GenerationRequest) -> None:
        """Take a request out of the queue or the batch, if it is still there."""
        with self._lock:
            self._scheduler.remove(request)

    @contextlib.contextmanager
    def submitted(self, requests: list[GenerationRequest]) -> Iterator[None]:
        """Submit requests together, and on leaving abort those that are unfinished."""
        try:
            with self._lock:
                for request in requests:
                    self.submit(request)
            yield
        finally:
            for request in requests:
                self.abort(request)

    def run(
        self, requests: Iterable[GenerationRequest], all_max: Callable[[int], int] | None = None
    ) -> Iterator[GenerationRequest]:
        """Yield each request as it finishes, taking new ones as there is room. For one thread only.

        Ranks that shard the weights must make the same forward passes. So `all_max` gets this
        rank's number of unfinished requests before each pass, and returns the largest of any rank.
        """
        return self._scheduler.answer(requests, all_max)

    @contextlib.contextmanager
    def computing(self, *, for_long: bool = False) -> Iterator[None]:
        """Enter the context that `step` and `run` need. `for_long` suits a long job on the CPU.

        After `from_model` this is only autocast: the device, malloc and out-of-memory errors are
        left to the owner of the model.
        """
        with contextlib.ExitStack() as stack:
            if self._loader:
                device = self._loader.device
                if prepare_device(device) == "cpu":
                    stack.enter_context(freed_memory_kept(for_long=for_long))
                remedy = "--batch-size or --max-new-tokens"
                stack.enter_context(explain_whole_model_oom(device, remedy))
            with self._runtime.autocast():
                yield

    def _set_up(
        self,
        processor: Processor,
        runtime: Runtime,
        config: EngineConfig,
        loader: ModelLoader | None,
    ) -> None:
        """Do what all constructors share, which needs no weights."""
        self.processor, self.config = processor, config
        self._runtime, self._loader = runtime, loader
        self._lock = threading.RLock()
        self.max_model_len = config.max_model_len or math.inf
        if loader and not config.max_model_len:
            max_seq_len = loader.preprocessor.settings.max_seq_len
            self.max_model_len = max(loader.context_length, max_seq_len)
        if processor.image_inputs and not config.allow_local_images:
            processor.image_inputs.image_loader.allows_paths_and_urls = False

    def _start(self, model: "Model") -> None:
        from erniekit.inference.scheduler import Scheduler

        batch_size = self.config.batch_size
        cache_tokens = self.config.cache_tokens or batch_size * CACHE_TOKENS_PER_REQUEST
        self._vocab_size = model.config.vocab_size
        self._scheduler = Scheduler(model, batch_size, cache_tokens, preempts=self.config.preempts)

    @cached_property
    def _parser(self) -> PromptParser:
        if self._loader:
            return self._loader.prompt_parser
        uses_template = self.processor.template is not None
        task = Task(
            name="generation",
            parse=parse_conversation if uses_template else parse_document,
            uses_template=uses_template,
            reads_images=self.processor.image_inputs is not None,
        )
        return PromptParser(Preprocessor(DataArguments(), task, self.processor), is_strict=False)

    def _build_requests(
        self, prompts: Iterable[Any], sampling: SamplingParams
    ) -> list[GenerationRequest]:
        requests = []
        for number, row in enumerate(prompts):
            try:
                with self._lock:
                    prompt = self.encode(row)
                self.check_length(prompt)
            except DataError as error:
                raise DataError(f"Prompt {number + 1}: {error}") from None
            requests.append(self.build_request(prompt, sampling, number))
        return requests
