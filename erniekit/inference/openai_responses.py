"""The responses of OpenAI's API, whole or as a stream of chunks, for chat and text completions."""

import json
import math
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from erniekit.data.tokenization.replies import Reply
from erniekit.data.tokenization.tokenizer import Tokenizer
from erniekit.errors import NotFinite
from erniekit.inference.request import GenerationRequest, Request, ScoringRequest
from erniekit.inference.sampler import TokenLogprob

Json = dict[str, Any]


class Update(NamedTuple):
    """One choice's whole answer so far. It does not change, so any thread may read it."""

    reply: Reply
    #: The tokens whose logprobs are reported.
    logprobs: Sequence[TokenLogprob] = ()
    finish_reason: str | None = None


class Job:
    """The engine's requests for one client's request, and the response that they add up to."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self,
        choices: Sequence[GenerationRequest],
        tokenizer: Tokenizer,
        *,
        prompt_tokens: int,
        streams: bool,
        streams_usage: bool,
    ) -> None:
        self._choices, self._tokenizer, self._prompt_tokens = choices, tokenizer, prompt_tokens
        self.streams, self._streams_usage = streams, streams_usage
        self.requests: list[Request] = [*choices]
        self._common = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time())}
        #: For each choice, what its chunks have sent so far.
        self._sent: dict[int, Update] = defaultdict(lambda: Update(Reply.plain("")))

    def update(self, request: Request) -> Update | None:
        """Take a request's state, in the engine's thread. None if the client need not know it."""
        if request.finish_reason == "error":
            raise NotFinite
        if not isinstance(request, GenerationRequest):
            is_scored = request.finish_reason is not None
            return Update(Reply.plain(""), request.logprobs, "stop") if is_scored else None
        if not (self.streams or request.finish_reason):
            return None
        logprobs = self._reported_logprobs(request) if request.sampling.reports_logprobs else ()
        return Update(request.reply(), logprobs, request.finish_reason)

    def is_finished(self, updates: Mapping[Request, Update]) -> bool:
        return all(r in updates and updates[r].finish_reason for r in self.requests)

    def response(self, updates: Mapping[Request, Update]) -> Json:
        """Return the body for a client that does not stream, without `model`."""
        choices = list(self._whole_choices(updates))
        return self._common | {
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    def chunks(self, updates: Mapping[Request, Update]) -> Iterator[Json]:
        """Yield what is new since the last call, without `model`."""
        chunk = self._common | {"object": self.chunk_object}
        if self._streams_usage:
            chunk["usage"] = None
        for choice in self._new_choices(updates):
            yield chunk | {"choices": [choice]}
        if self._streams_usage and self.is_finished(updates):
            yield chunk | {"choices": [], "usage": self._usage()}

    def _reported_logprobs(self, request: GenerationRequest) -> list[TokenLogprob]:
        raise NotImplementedError

    def _whole_choices(self, updates: Mapping[Request, Update]) -> Iterator[Json]:
        raise NotImplementedError

    def _new_choices(self, updates: Mapping[Request, Update]) -> Iterator[Json]:
        raise NotImplementedError

    def _usage(self) -> dict[str, int]:
        prompt, new = self._prompt_tokens, sum(len(choice.token_ids) for choice in self._choices)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}

    def _token_bytes(self, token_id: int) -> bytes:
        table = self._tokenizer.token_bytes
        return table[token_id] if token_id < len(table) else b""  # The head may be padded.


class ChatJob(Job):
    """A chat completion."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _reported_logprobs(self, request: GenerationRequest) -> list[TokenLogprob]:
        return request.answer_logprobs()

    def _whole_choices(self, updates: Mapping[Request, Update]) -> Iterator[Json]:
        for index, request in enumerate(self._choices):
            update = updates[request]
            calls, content = self._calls(update.reply), self._texts(update.reply)["content"]
            message: Json = {"role": "assistant", "content": content, "refusal": None}
            if update.reply.reasoning:
                message["reasoning_content"] = update.reply.reasoning
            if calls:
                message |= {"content": content or None, "tool_calls": calls}
            yield {
                "index": index,
                "message": message,
                "logprobs": self._logprobs(update.logprobs),
                "finish_reason": "tool_calls" if calls else update.finish_reason,
            }

    def _new_choices(self, updates: Mapping[Request, Update]) -> Iterator[Json]:
        """Yield each choice's role, then its text. Tool calls come whole, at the end."""
        for index, request in enumerate(self._choices):
            choice = {"index": index, "logprobs": None, "finish_reason": None}
            if index not in self._sent:
                yield choice | {"delta": {"role": "assistant", "content": ""}}
            sent = self._sent[index]
            update = updates.get(request, sent)
            if update is sent:
                continue
            self._sent[index] = update
            old, new = self._texts(sent.reply), self._texts(update.reply)
            if reasoning := new["reasoning_content"][len(old["reasoning_content"]) :]:
                yield choice | {"delta": {"reasoning_content": reasoning}}
            content = new["content"][len(old["content"]) :]
            tokens = update.logprobs[len(sent.logprobs) :]
            if content or tokens:
                yield choice | {"delta": {"content": content}, "logprobs": self._logprobs(tokens)}
            if update.finish_reason:
                calls = self._calls(update.reply)
                for number, call in enumerate(calls):
                    yield choice | {"delta": {"tool_calls": [{"index": number, **call}]}}
                reason = "tool_calls" if calls else update.finish_reason
                yield choice | {"delta": {}, "finish_reason": reason}

    def _texts(self, reply: Reply) -> dict[str, str]:
        """Return the reasoning and content. Without tools, what looks like a call is content."""
        content = reply.content if self._choices[0].tools else reply.text
        return {"reasoning_content": reply.reasoning, "content": content}

    def _calls(self, reply: Reply) -> list[Json]:
        return [
            {
                "id": uuid.uuid4().hex[:9],  # Mistral's templates take only nine characters.
                "type": "function",
                "function": {
                    "name": call["name"],
                    "arguments": json.dumps(call["arguments"], ensure_ascii=False),
                },
            }
            for call in (reply.tool_calls if self._choices[0].tools else ())
        ]

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> Json | None:
        if not self._choices[0].sampling.reports_logprobs:
            return None
        content = [
            self._entry(token_id, logprob)
            | {"top_logprobs": [self._entry(*other) for other in top]}
            for token_id, logprob, top in tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float) -> Json:
        spelled = self._token_bytes(token_id)
        text = spelled.decode(errors="backslashreplace")
        return {"token": text, "logprob": logprob, "bytes": list(spelled)}


class TextPrompt(NamedTuple):
    """One prompt of a text completion, with the requests for it."""

    text: str
    token_ids: list[int]
    #: Its `n` answers, or None for each if `max_tokens` is 0.
    answers: Sequence[GenerationRequest | None]
    #: Scores the tokens after the first, if they are echoed with their logprobs.
    scoring: ScoringRequest | None


class TextJob(Job):
    """A text completion, of one prompt or of several."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        prompts: Sequence[TextPrompt],
        tokenizer: Tokenizer,
        *,
        echoes: bool,
        has_logprobs: bool,
        streams: bool,
        streams_usage: bool,
    ) -> None:
        super().__init__(
            [answer for prompt in prompts for answer in prompt.answers if answer],
            tokenizer,
            prompt_tokens=sum(len(prompt.token_ids) for prompt in prompts),
            streams=streams,
            streams_usage=streams_usage,
        )
        self._prompts, self._echoes, self._has_logprobs = prompts, echoes, has_logprobs
        # Scoring comes first, so that the answers reuse its KV cache.
        self.requests[:0] = [prompt.scoring for prompt in prompts if prompt.scoring]
        for request in self.requests:
            request.group = self
        #: For each choice, the `text_offset` of its next token.
        self._offsets: dict[int, int] = {}

    def _reported_logprobs(self, request: GenerationRequest) -> list[TokenLogprob]:
        """Include the stop token, as vLLM does. Evaluation harnesses count on that."""
        return [] if request.may_be_replaced else request.logprobs[:]

    def _whole_choices(self, updates: Mapping[Request, Update]) -> Iterator[Json]:
        return self._new_choices(updates)

    def _new_choices(self, updates: Mapping[Request, Update]) -> Iterator[Json]:
        choices = ((prompt, answer) for prompt in self._prompts for answer in prompt.answers)
        for index, (prompt, answer) in enumerate(choices):
            is_ready = all(r in updates for r in (answer, prompt.scoring) if r)
            if not is_ready or self._sent[index].finish_reason:
                continue
            sent = self._sent[index]
            update = self._sent[index] = (
                updates[answer] if answer else sent._replace(finish_reason="length")
            )
            text = update.reply.text[len(sent.reply.text) :]
            tokens = [*update.logprobs[len(sent.logprobs) :]]
            if index not in self._offsets:
                self._offsets[index] = 0 if self._echoes else len(prompt.text)
                if self._echoes:
                    scored = updates[prompt.scoring].logprobs if prompt.scoring else ()
                    text = prompt.text + text
                    tokens = [TokenLogprob(prompt.token_ids[0]), *scored, *tokens]
            if text or tokens or update.finish_reason:
                logprobs = self._logprobs(index, tokens) if self._has_logprobs else None
                reason = update.finish_reason
                yield {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, logprob, top in tokens:
            is_scored = not math.isnan(logprob)  # Nothing comes before a prompt's first token.
            likeliest = {self._name(other): value for other, value in (*top, (token_id, logprob))}
            columns["tokens"].append(self._name(token_id))
            columns["token_logprobs"].append(logprob if is_scored else None)
            columns["top_logprobs"].append(likeliest if is_scored else None)
            columns["text_offset"].append(self._offsets[index])
            # A character counts at its first byte. The others are 10xxxxxx.
            self._offsets[index] += sum(byte >> 6 != 2 for byte in self._token_bytes(token_id))
        return columns

    def _name(self, token_id: int) -> str:
        """Return a token's text, or for part of a character its bytes as OpenAI spells them."""
        spelled = self._token_bytes(token_id)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
