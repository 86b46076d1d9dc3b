"""Requests, responses and errors of OpenAI's chat completions API."""

import dataclasses
import json
import re
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from erniekit.config.validators import WrongSettings
from erniekit.data.samples.loss_masks import MAX_TOKEN_CHARS
from erniekit.data.sources.records import parse_json
from erniekit.data.tokenization.replies import Reply
from erniekit.data.tokenization.vocabulary import ID_BYTES
from erniekit.errors import ErnieKitError
from erniekit.inference.engine import Responder
from erniekit.inference.request import GenerationRequest, SamplingParams
from erniekit.utils.text import excerpt

# WAS-MODULE-DOC A request in OpenAI's words, and the errors that it can get.


#: For a model whose config.json names none.
_CONTEXT = 32_768
#: Of a request's images together. Decoding them takes the model's thread about a second.
MAX_PIXELS = 50_000_000
#: What would change the answer, and is not built -> the values that ask for nothing.
_NOT_BUILT: dict[str, tuple[Any, ...]] = {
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
_CONSTRAINS = re.compile(
    r"guided|grammar|schema|regex|ebnf|structur|constrain|penalty$|logit|^choices?$|_budget"
)
_DATA_URI = re.compile(r"'data:[\w/.+-]*;base64,[^']*'")
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class APIError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ):
        super().__init__(message)
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """Other fields that are not refused, such as `user` and `model`, change nothing."""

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
    body: bytes, responder: Responder, defaults: SamplingParams, longest_row: int | None
) -> tuple[ChatRequest, GenerationRequest]:
    """With `longest_row`, an answer without a limit goes on until its row has that many tokens."""
    try:
        request = _parsed(body)
        return request, _row(request, responder, defaults, longest_row)
    except WrongSettings as error:
        raise APIError(400, str(error), param=error.faults[0].key) from None
    except ErnieKitError as error:
        raise APIError(400, str(error), param="messages") from None


def _parsed(body: bytes) -> ChatRequest:
    try:
        given = parse_json(body.decode("utf-8-sig", "surrogateescape"), "The request")
    except ErnieKitError as error:
        raise APIError(400, str(error), "invalid_json") from None
    if not isinstance(given, dict):
        raise APIError(400, "The request is no JSON object. Send one with 'messages'.")
    for name, value in given.items():
        if value is not None and _changes_the_answer(name.lower(), value):
            message = f"{name[:100]}: {excerpt(value)} is not supported. Leave it out."
            raise APIError(400, message, "unsupported_parameter", name[:100])
    try:
        return ChatRequest.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise APIError(400, f"{place}: {fault['msg']}.", param=str(fault["loc"][0])) from None


def _changes_the_answer(name: str, value: Any) -> bool:
    if name in _NOT_BUILT:
        return value not in _NOT_BUILT[name]
    neutral: tuple[Any, ...] = (1,) if name.endswith("penalty") else (False, "", [], {})
    return bool(_CONSTRAINS.search(name)) and value not in neutral


def _row(
    request: ChatRequest, responder: Responder, defaults: SamplingParams, longest_row: int | None
) -> GenerationRequest:
    context = responder.files.context
    context = _CONTEXT if context == float("inf") else int(context)
    row: dict[str, Any] = {"messages": request.messages}
    if request.tools and request.tool_choice != "none":
        responder.form.check_reads_calls()
        row["tools"] = request.tools
    if request.chat_template_kwargs:
        row["chat_template_kwargs"] = request.chat_template_kwargs
    if len(_DATA_URI.sub("", str(row))) > context * MAX_TOKEN_CHARS:
        raise _too_long(context, f"far more than {context:,} tokens")
    question = responder.question(row, answered=False, most_pixels=MAX_PIXELS)
    prompt = len(question.prompt) // ID_BYTES
    wanted = request.max_completion_tokens or request.max_tokens
    if prompt + (wanted or 1) > context:
        raise _too_long(
            context,
            f"{prompt:,} tokens" + (f", and {wanted:,} more are asked for" if wanted else ""),
        )
    names = ("temperature", "top_p", "top_k", "seed", "stop")
    given = {name: getattr(request, name) for name in names if getattr(request, name) is not None}
    longest = max(defaults.max_new_tokens, (longest_row or 0) - prompt)
    given["max_new_tokens"] = wanted or min(longest, context - prompt)
    if given.get("top_k") == -1:  # As vLLM spells "all".
        given["top_k"] = 0
    return responder.row(question, dataclasses.replace(defaults, **given))


def _too_long(context: int, what: str) -> APIError:
    return APIError(
        400,
        f"This model's maximum context length is {context:,} tokens. The messages have {what}. "
        "Shorten them, or lower max_tokens.",
        "context_length_exceeded",
        "messages",
    )


class Completion:
    """An answer in OpenAI's words, whole or in chunks."""

    def __init__(self, request: ChatRequest, row: GenerationRequest, model: str) -> None:
        self._request, self._row = request, row
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._sent = {"reasoning_content": 0, "content": 0}
        self._gives_usage = bool(request.stream_options and request.stream_options.include_usage)

    def whole(self, reply: Reply) -> dict[str, Any]:
        calls, texts = self._calls(reply), self._texts(reply)
        message: dict[str, Any] = {
            "role": "assistant",
            "content": texts["content"],
            "refusal": None,
        }
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if calls:
            message |= {"content": texts["content"] or None, "tool_calls": calls}
        choice = {
            "index": 0,
            "message": message,
            "logprobs": None,
            "finish_reason": self._reason(calls),
        }
        return self._head | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": self._usage(),
        }

    def first_chunk(self) -> dict[str, Any]:
        return self._chunk({"role": "assistant", "content": ""})

    def chunks(self, reply: Reply, is_last: bool) -> Iterator[dict[str, Any]]:
        """What is new in it. A call is sent whole, at the end."""
        for key, text in self._texts(reply).items():
            if new := text[self._sent[key] :]:
                self._sent[key] = len(text)
                yield self._chunk({key: new})
        if is_last:
            for index, call in enumerate(calls := self._calls(reply)):
                yield self._chunk({"tool_calls": [{"index": index, **call}]})
            yield self._chunk({}, self._reason(calls))
            if self._gives_usage:
                yield self._chunk({}) | {"choices": [], "usage": self._usage()}

    def _texts(self, reply: Reply) -> dict[str, str]:
        """Without tools in the request, what looks like a call is text."""
        content = reply.content if self._row.tools else reply.text
        return {"reasoning_content": reply.reasoning, "content": content}

    def _calls(self, reply: Reply) -> list[dict[str, Any]]:
        calls = reply.tool_calls if self._row.tools else ()
        return [
            {
                "id": uuid.uuid4().hex[:9],  # Mistral's templates take only nine characters.
                "type": "function",
                "function": {
                    "name": call["name"],
                    "arguments": json.dumps(call["arguments"], ensure_ascii=False),
                },
            }
            for call in calls[: 1 if self._request.parallel_tool_calls is False else None]
        ]

    def _reason(self, calls: list[Any]) -> str | None:
        return "tool_calls" if calls else self._row.finish_reason

    def _usage(self) -> dict[str, int]:
        prompt, drawn = self._row.prompt_length, self._row.drawn
        return {"prompt_tokens": prompt, "completion_tokens": drawn, "total_tokens": prompt + drawn}

    def _chunk(self, delta: dict[str, Any], reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        usage = {"usage": None} if self._gives_usage else {}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice], **usage}
