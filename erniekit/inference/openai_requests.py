"""Read OpenAI's requests for chat and text completions, and refuse what cannot be honoured."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from erniekit.config.validators import CONSTRAINT_KEYS, InvalidSettings
from erniekit.data.formats.conversation import Document
from erniekit.data.samples.loss_masks import MAX_TOKEN_CHARS
from erniekit.data.samples.prompts import Prompt, build_prompt
from erniekit.data.sources.records import parse_json
from erniekit.data.tokenization.vocabulary import ID_BYTES, as_list
from erniekit.errors import ErnieKitError
from erniekit.inference.constraints import ConstraintCompiler
from erniekit.inference.engine import Engine, PromptTooLong
from erniekit.inference.openai_responses import ChatJob, Job, TextJob, TextPrompt
from erniekit.inference.request import ScoringRequest
from erniekit.inference.sampling_params import (
    MAX_CHOICES,
    MAX_TOP_LOGPROBS,
    SamplingParams,
)
from erniekit.utils.text import excerpt

#: The most choices in a response: `n` for each prompt. It is OpenAI's limit on `n`.
MAX_ANSWERS = 128
_MAX_ECHOED_LOGPROBS = 200_000
#: OpenAI's default for `max_tokens` in a text completion.
_TEXT_COMPLETION_TOKENS = 16
#: The fields that mean the same in `SamplingParams`.
_SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "seed", "stop", "n", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
#: Fields that one route or both lack -> the values that ask for nothing. In a route that lacks the
#: field, any other value gets a 400.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    **dict.fromkeys(("min_p", "top_logprobs"), (0,)),
    "tool_choice": ("auto", "none"),
    **dict.fromkeys(("messages", "tools"), ([],)),
    "chat_template_kwargs": ({},),
    **dict.fromkeys(("prompt", "suffix"), ("",)),
    "modalities": (["text"],),
    **dict.fromkeys(("functions", "function_call", "audio", "web_search_options"), ()),
    **dict.fromkeys(("reasoning_effort", "reasoning", "thinking", "enable_thinking"), ()),
    "verbosity": ("medium",),
    # Those of vLLM, SGLang, FastDeploy, llama.cpp, Ollama and TGI.
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt", "include_reasoning"), (True,)),
    **dict.fromkeys(("typical_p", "tfs_z", "num_beams"), (1,)),
    **dict.fromkeys(("min_tokens", "top_a", "mirostat", "xtc_probability", "n_probs"), (0,)),
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("ignore_eos", "echo", "use_beam_search", "add_special_tokens"), (False,)),
    **dict.fromkeys(("continue_final_message", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("no_stop_trim", "disable_chat_template"), (False,)),
    **dict.fromkeys(("stop_token_ids", "stop_sequences", "documents", "lora", "samplers"), ([],)),
    **dict.fromkeys(("bad_words", "bad_words_token_ids", "logits_processors"), ([],)),
    **dict.fromkeys(("mm_processor_kwargs", "vllm_xargs", "options", "extra_body"), ({},)),
    **dict.fromkeys(("allowed_token_ids", "chat_template", "prompt_logprobs", "format"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_token_ids", "lora_path"), ()),
    **dict.fromkeys(("max_new_tokens", "n_predict", "reasoning_max_tokens"), ()),
    **dict.fromkeys(("num_predict", "max_output_tokens", "think", "text", "system"), ()),
    "min_new_tokens": (0,),
    "do_sample": (),
    "top_n_sigma": (0, -1),
}
#: Servers keep inventing names for constraints and penalties.
_CONSTRAINT_NAME = re.compile(
    r"guided|grammar|schema|regex|ebnf|structur|constrain|penalty$|logit|^choices?$|_budget"
)
_DATA_URI = re.compile(r"'data:[\w/.+-]*;base64,[^']*'")
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class APIError(Exception):
    """An HTTP error status, with OpenAI's error object as its `body`."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        default_kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(status, default_kind)
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _StreamOptions(BaseModel):
    """A request's `stream_options`."""

    include_usage: bool | None = None


class _JsonSchema(BaseModel):
    """The `json_schema` of a `response_format`. It is enforced whether it is `strict` or not."""

    definition: Annotated[dict[str, Any], Field(alias="schema")]


class _ResponseFormat(BaseModel):
    """A request's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    #: Where llama.cpp takes the schema of a `json_object`.
    definition: Annotated[dict[str, Any] | None, Field(alias="schema")] = None


class _StructuredOutputs(BaseModel):
    """vLLM's `structured_outputs`."""

    model_config = ConfigDict(extra="forbid", strict=True)

    definition: Annotated[Any, Field(alias="json")] = None
    regex: str | None = None
    choice: list[str] | None = None


class _Body(BaseModel):
    """The fields of both routes. Others that are not refused, such as `user`, have no effect."""

    model_config = ConfigDict(extra="allow", strict=True)

    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: Any = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    #: vLLM's earlier names.
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def constraints(self) -> Iterator[tuple[str, str, Any]]:
        """Yield each constraint as its field, the field of `SamplingParams`, and its value."""
        form, outputs = self.response_format, self.structured_outputs or _StructuredOutputs()
        schema = None
        if form and form.type != "text":
            schema = form.json_schema.definition if form.json_schema else form.definition
            if schema is None and form.type == "json_schema":
                message = "response_format: Give the schema, as json_schema.schema."
                raise APIError(400, message, param="response_format")
            schema = {"type": "object"} if schema is None else schema
        for field, key, value in (
            ("response_format", "json_schema", schema),
            ("structured_outputs", "json_schema", outputs.definition),
            ("structured_outputs", "regex", outputs.regex),
            ("structured_outputs", "choices", outputs.choice),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex or None),
            ("guided_choice", "choices", self.guided_choice),
        ):
            if key == "json_schema" and isinstance(value, str):
                try:
                    yield field, key, parse_json(value, field)
                except ErnieKitError as error:
                    raise APIError(400, str(error), param=field) from None
            elif value is not None:
                yield field, key, value


class _ChatBody(_Body):
    """The body of `POST /v1/chat/completions`."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None


class _TextBody(_Body):
    """The body of `POST /v1/completions`."""

    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool | None = None
    #: The number of alternatives for each token.
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None


@dataclasses.dataclass(frozen=True)
class ServerDefaults:
    """The engine of a server, and what it does where a request says nothing.

    Without `max_tokens`, a chat answer may have `sampling.max_new_tokens`, or as many as bring the
    request to `total_tokens` if that is more. That is 0 where the user has limited answers.
    """

    engine: Engine
    sampling: SamplingParams
    total_tokens: int


class APIRequest:
    """A client's request, parsed and tokenized. Its methods raise APIError."""

    _body_class: type[_Body]
    #: The field that holds the prompt.
    _prompt_field: str

    def __init__(self, content: bytes, defaults: ServerDefaults) -> None:
        self._defaults, self._engine = defaults, defaults.engine
        #: For each field of `SamplingParams` that has another name here, that name.
        self._field_names: dict[str, str] = {}
        self._body: Any = _parse_body(content, self._body_class)
        with self._as_api_errors():
            self._sampling = dataclasses.replace(defaults.sampling, **self._sampling_fields())
            self._prompts = self._encode()
            self._check_size()

    @property
    def has_constraint(self) -> bool:
        """Whether `build_job` may have to compile a grammar, which can take a second."""
        return ConstraintCompiler.is_needed(self._sampling, self._prompts[0].tools)

    def build_job(self) -> Job:
        options = self._body.stream_options
        streams_usage = bool(options and options.include_usage)
        with self._as_api_errors():
            return self._build_job(streams=bool(self._body.stream), streams_usage=streams_usage)

    def _encode(self) -> list[Prompt]:
        raise NotImplementedError

    def _build_job(self, *, streams: bool, streams_usage: bool) -> Job:
        raise NotImplementedError

    def _sampling_fields(self) -> dict[str, Any]:
        values = {name: getattr(self._body, name) for name in _SAMPLING_FIELDS}
        given = {name: value for name, value in values.items() if value is not None}
        if given.get("top_k") == -1:  # As vLLM spells "all".
            given["top_k"] = 0
        constraints = list(self._body.constraints())
        if constraints[1:]:
            (first, *_), (second, *_), *_ = constraints
            message = f"{second}: An answer follows one constraint, and {first} has one too."
            raise APIError(400, message, param=second)
        if constraints or self._body.response_format:  # They replace the server's own.
            given |= dict.fromkeys(CONSTRAINT_KEYS)
        for field, key, value in constraints:
            given[key], self._field_names[key] = value, field
        return given

    def _check_size(self) -> None:
        answers = len(self._prompts) * self._sampling.n
        if answers > MAX_ANSWERS:
            message = f"n: That is {answers:,} answers in all, and the limit is {MAX_ANSWERS}."
            raise APIError(400, message, param="n")
        if answers * len(self._sampling.choices or ()) > MAX_CHOICES:
            message = f"n: At most {MAX_CHOICES:,} choices are scored in all answers. Lower n."
            raise APIError(400, message, param="n")

    def _check_characters(self, characters: int) -> None:
        """Refuse a prompt that is not worth tokenizing."""
        context = int(self._engine.max_model_len)
        if characters > context * MAX_TOKEN_CHARS:
            raise self._too_long(f"far more than {context:,} tokens")

    def _with_length(self, prompt: Prompt, wanted: int | None, default: int) -> SamplingParams:
        """Set the answer's length to `wanted`, or else to as much of `default` as fits."""
        try:
            length = self._engine.check_length(prompt, 1 if wanted is None else wanted)
        except PromptTooLong as error:
            more = f", and {wanted:,} more are asked for" if wanted else ""
            raise self._too_long(f"{error.length:,} tokens{more}") from None
        room = int(self._engine.max_model_len) - length
        return dataclasses.replace(
            self._sampling, max_new_tokens=wanted or max(1, min(default, room))
        )

    def _too_long(self, what: str) -> APIError:
        return APIError(
            400,
            f"This model's maximum context length is {self._engine.max_model_len:,.0f} tokens. The "
            f"prompt has {what}. Shorten it, or lower max_tokens.",
            "context_length_exceeded",
            self._prompt_field,
        )

    @contextlib.contextmanager
    def _as_api_errors(self) -> Iterator[None]:
        try:
            yield
        except InvalidSettings as error:
            key, problem = error.errors[0]
            field = self._field_names.get(key, key)
            raise APIError(400, f"{field}: {problem}", param=field) from None
        except ErnieKitError as error:
            raise APIError(400, str(error), param=self._prompt_field) from None


class ChatRequest(APIRequest):
    """A request for a chat completion."""

    _body_class, _prompt_field = _ChatBody, "messages"

    def _sampling_fields(self) -> dict[str, Any]:
        body = self._body
        return super()._sampling_fields() | {
            "logprobs": bool(body.logprobs),
            "top_logprobs": body.top_logprobs or 0,
            "tool_choice": "auto" if body.tool_choice in (None, "none") else body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
        }

    def _encode(self) -> list[Prompt]:
        body = self._body
        row: dict[str, Any] = {"messages": body.messages}
        if body.tools and body.tool_choice != "none":
            self._engine.processor.reply_parser.check_parses_tool_calls()
            row["tools"] = body.tools
        if body.chat_template_kwargs:
            row["chat_template_kwargs"] = body.chat_template_kwargs
        self._check_characters(len(_DATA_URI.sub("", str(row))))
        return [self._engine.encode(row, allow_reference=False)]

    def _build_job(self, *, streams: bool, streams_usage: bool) -> Job:
        [prompt], defaults = self._prompts, self._defaults
        length = len(prompt.token_ids) // ID_BYTES
        share = (defaults.total_tokens - length) // self._sampling.n
        wanted = self._body.max_completion_tokens or self._body.max_tokens
        sampling = self._with_length(prompt, wanted, max(defaults.sampling.max_new_tokens, share))
        return ChatJob(
            self._engine.build_requests(prompt, sampling),
            self._engine.processor.tokenizer,
            prompt_tokens=length,
            streams=streams,
            streams_usage=streams_usage,
        )


class TextRequest(APIRequest):
    """A request for a text completion, whose prompts are continued without the chat template."""

    _body_class, _prompt_field = _TextBody, "prompt"

    def _sampling_fields(self) -> dict[str, Any]:
        alternatives = self._body.logprobs
        logprobs = {"logprobs": alternatives is not None, "top_logprobs": alternatives or 0}
        return super()._sampling_fields() | logprobs

    def _encode(self) -> list[Prompt]:
        given = self._body.prompt
        is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
        self._given = given if is_several else [given]
        if len(self._given) > MAX_ANSWERS:
            raise APIError(400, f"prompt: The limit is {MAX_ANSWERS} prompts.", param="prompt")
        return [self._encode_one(prompt)._replace(is_raw=True) for prompt in self._given]

    def _encode_one(self, given: Any) -> Prompt:
        if isinstance(given, str):
            self._check_characters(len(given))
            return build_prompt(Document(given), self._engine.processor)
        if isinstance(given, list):
            self._check_characters(len(given) * MAX_TOKEN_CHARS)
        return self._engine.prompt_from_ids(given)

    def _check_echo_size(self) -> None:
        """Refuse a response that would mostly be copies of the prompts, or their logprobs."""
        tokens = sum(len(prompt.token_ids) for prompt in self._prompts) // ID_BYTES
        logprobs = tokens * self._sampling.n * (self._sampling.top_logprobs + 1)
        if self._sampling.logprobs and logprobs > _MAX_ECHOED_LOGPROBS:
            message = (
                f"echo: That is {logprobs:,} logprobs, and the limit is {_MAX_ECHOED_LOGPROBS:,}. "
                "Send fewer prompts, or lower logprobs."
            )
            raise APIError(400, message, param="echo")
        if self._sampling.n > 1 and tokens * self._sampling.n > self._engine.max_model_len:
            message = "echo: With this n, the echoed prompts are longer than the context. Lower n."
            raise APIError(400, message, param="echo")

    def _build_job(self, *, streams: bool, streams_usage: bool) -> Job:
        body, tokenizer = self._body, self._engine.processor.tokenizer
        wanted = body.max_completion_tokens or body.max_tokens
        is_limited = not self._defaults.total_tokens
        default = self._sampling.max_new_tokens if is_limited else _TEXT_COMPLETION_TOKENS
        scores_prompts = body.echo and self._sampling.logprobs
        if body.echo:
            self._check_echo_size()
        prompts = []
        for number, (given, prompt) in enumerate(zip(self._given, self._prompts)):
            sampling, ids = self._with_length(prompt, wanted, default), as_list(prompt.token_ids)
            answers: list[Any] = [None] * sampling.n
            if wanted != 0:
                answers = self._engine.build_requests(prompt, sampling, number)
            scoring = None
            if scores_prompts and len(ids) > 1:
                self._engine.check_vocabulary(ids)
                scoring = ScoringRequest(ids[:1], ids[1:], top_logprobs=sampling.top_logprobs)
            text = given if isinstance(given, str) else tokenizer.decode(ids)
            prompts.append(TextPrompt(text, ids, answers, scoring))
        return TextJob(
            prompts,
            tokenizer,
            echoes=bool(body.echo),
            has_logprobs=self._sampling.logprobs,
            streams=streams,
            streams_usage=streams_usage,
        )


def _parse_body(content: bytes, body_class: type[_Body]) -> _Body:
    try:
        given = parse_json(content.decode("utf-8-sig", "surrogateescape"), "The request")
    except ErnieKitError as error:
        raise APIError(400, str(error), "invalid_json") from None
    if not isinstance(given, dict):
        raise APIError(400, "The request is no JSON object. Send one with its fields.")
    for name, value in given.items():
        is_known = name in body_class.model_fields
        if value is not None and not is_known and _is_unsupported(name.lower(), value):
            message = f"{name[:100]}: {excerpt(value)} is not supported. Leave it out."
            raise APIError(400, message, "unsupported_parameter", name[:100])
    try:
        return body_class.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:200]
        problem = re.sub(r" or instance of \w+", "", first["msg"])
        raise APIError(400, f"{place}: {problem}.", param=str(first["loc"][0])) from None


def _is_unsupported(name: str, value: Any) -> bool:
    """Whether a field that the route lacks asks for something."""
    if name in _NEUTRAL_VALUES:
        return value not in _NEUTRAL_VALUES[name]
    neutral: tuple[Any, ...] = (1,) if name.endswith("penalty") else (False, "", [], {})
    is_miscased = name in _ChatBody.model_fields
    return bool(is_miscased or _CONSTRAINT_NAME.search(name)) and value not in neutral
