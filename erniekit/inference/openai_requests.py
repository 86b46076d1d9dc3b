"""Requests, responses and errors of OpenAI's chat completions API."""

import dataclasses
import json
import re
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from erniekit.config.validators import InvalidSettings
from erniekit.data.samples.loss_masks import MAX_TOKEN_CHARS
from erniekit.data.sources.records import parse_json
from erniekit.data.tokenization.replies import Reply
from erniekit.errors import ErnieKitError
from erniekit.inference.engine import Engine, PromptTooLong
from erniekit.inference.request import GenerationRequest, SamplingParams
from erniekit.utils.text import excerpt

#: Fields that are not implemented -> their neutral values. Any other value gets a 400.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "top_logprobs"), (0,)),
    "logprobs": (False,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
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


class ChatRequest(BaseModel):
    """A request's body. Other fields that are not refused, such as `user`, have no effect."""

    model_config = ConfigDict(extra="allow", strict=True)

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: Any = None


def read_request(
    body: bytes, engine: Engine, defaults: SamplingParams, total_tokens: int
) -> tuple[ChatRequest, GenerationRequest]:
    """Parse a request's body, and build the engine's request for it. Raises APIError.

    Without `max_tokens`, an answer may have `defaults.max_new_tokens`, or as many as bring the
    request to `total_tokens` if that is more.
    """
    try:
        request = _parse_body(body)
        return request, _build_request(request, engine, defaults, total_tokens)
    except InvalidSettings as error:
        raise APIError(400, str(error), param=error.errors[0].key) from None
    except ErnieKitError as error:
        raise APIError(400, str(error), param="messages") from None


def _parse_body(body: bytes) -> ChatRequest:
    try:
        given = parse_json(body.decode("utf-8-sig", "surrogateescape"), "The request")
    except ErnieKitError as error:
        raise APIError(400, str(error), "invalid_json") from None
    if not isinstance(given, dict):
        raise APIError(400, "The request is no JSON object. Send one with 'messages'.")
    for name, value in given.items():
        if value is not None and _is_unsupported(name.lower(), value):
            message = f"{name[:100]}: {excerpt(value)} is not supported. Leave it out."
            raise APIError(400, message, "unsupported_parameter", name[:100])
    try:
        return ChatRequest.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise APIError(400, f"{place}: {first['msg']}.", param=str(first["loc"][0])) from None


def _is_unsupported(name: str, value: Any) -> bool:
    """Whether a field asks for something that is not implemented."""
    if name in _NEUTRAL_VALUES:
        return value not in _NEUTRAL_VALUES[name]
    neutral: tuple[Any, ...] = (1,) if name.endswith("penalty") else (False, "", [], {})
    return bool(_CONSTRAINT_NAME.search(name)) and value not in neutral


def _build_request(
    request: ChatRequest, engine: Engine, defaults: SamplingParams, total_tokens: int
) -> GenerationRequest:
    context = int(engine.max_model_len)
    row: dict[str, Any] = {"messages": request.messages}
    if request.tools and request.tool_choice != "none":
        engine.processor.reply_parser.check_parses_tool_calls()
        row["tools"] = request.tools
    if request.chat_template_kwargs:
        row["chat_template_kwargs"] = request.chat_template_kwargs
    if len(_DATA_URI.sub("", str(row))) > context * MAX_TOKEN_CHARS:  # Not worth tokenizing.
        raise _too_long(context, f"far more than {context:,} tokens")
    prompt = engine.encode(row, allow_reference=False)
    wanted = request.max_completion_tokens or request.max_tokens
    try:
        length = engine.check_length(prompt, wanted or 1)
    except PromptTooLong as error:
        more = f", and {wanted:,} more are asked for" if wanted else ""
        raise _too_long(context, f"{error.length:,} tokens{more}") from None
    names = ("temperature", "top_p", "top_k", "seed", "stop")
    given = {name: getattr(request, name) for name in names if getattr(request, name) is not None}
    longest = max(defaults.max_new_tokens, total_tokens - length)
    given["max_new_tokens"] = wanted or min(longest, context - length)
    if given.get("top_k") == -1:  # As vLLM spells "all".
        given["top_k"] = 0
    return engine.build_request(prompt, dataclasses.replace(defaults, **given))


def _too_long(context: int, what: str) -> APIError:
    return APIError(
        400,
        f"This model's maximum context length is {context:,} tokens. The messages have {what}. "
        "Shorten them, or lower max_tokens.",
        "context_length_exceeded",
        "messages",
    )


class Completion:
    """Formats one request's answer as OpenAI's response, or as its stream of chunks."""

    def __init__(self, request: ChatRequest, generation: GenerationRequest, model: str) -> None:
        self._request, self._generation = request, generation
        self._common_fields: dict[str, Any] = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._sent = {"reasoning_content": 0, "content": 0}
        self._gives_usage = bool(request.stream_options and request.stream_options.include_usage)

    def response(self, reply: Reply) -> dict[str, Any]:
        """Return the body for a client that does not stream."""
        calls, content = self._calls(reply), self._texts(reply)["content"]
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if calls:
            message |= {"content": content or None, "tool_calls": calls}
        reason = self._finish_reason(calls)
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reason}
        fields = {"object": "chat.completion", "choices": [choice], "usage": self._usage()}
        return self._common_fields | fields

    def first_chunk(self) -> dict[str, Any]:
        return self._chunk({"role": "assistant", "content": ""})

    def chunks(self, reply: Reply, is_last: bool) -> Iterator[dict[str, Any]]:
        """Yield what is new in the reply. Tool calls come whole, at the end."""
        for key, text in self._texts(reply).items():
            if new := text[self._sent[key] :]:
                self._sent[key] = len(text)
                yield self._chunk({key: new})
        if is_last:
            calls = self._calls(reply)
            for index, call in enumerate(calls):
                yield self._chunk({"tool_calls": [{"index": index, **call}]})
            yield self._chunk({}, self._finish_reason(calls))
            if self._gives_usage:
                yield self._chunk({}) | {"choices": [], "usage": self._usage()}

    def _texts(self, reply: Reply) -> dict[str, str]:
        """Return the reasoning and content. Without tools, what looks like a call is content."""
        content = reply.content if self._generation.tools else reply.text
        return {"reasoning_content": reply.reasoning, "content": content}

    def _calls(self, reply: Reply) -> list[dict[str, Any]]:
        calls = reply.tool_calls if self._generation.tools else ()
        if self._request.parallel_tool_calls is False:
            calls = calls[:1]
        return [
            {
                "id": uuid.uuid4().hex[:9],  # Mistral's templates take only nine characters.
                "type": "function",
                "function": {
                    "name": call["name"],
                    "arguments": json.dumps(call["arguments"], ensure_ascii=False),
                },
            }
            for call in calls
        ]

    def _finish_reason(self, calls: list[Any]) -> str | None:
        return "tool_calls" if calls else self._generation.finish_reason

    def _usage(self) -> dict[str, int]:
        prompt, new = self._generation.prompt_length, self._generation.num_sampled
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}

    def _chunk(self, delta: dict[str, Any], reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        chunk = self._common_fields | {"object": "chat.completion.chunk", "choices": [choice]}
        if self._gives_usage:
            chunk["usage"] = None
        return chunk
