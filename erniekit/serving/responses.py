"""An answer in OpenAI's words, whole or in chunks."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from erniekit.data.text.replies import Reply
from erniekit.inference.rows import Row
from erniekit.serving.requests import ChatRequest


class Completion:
    def __init__(self, request: ChatRequest, row: Row, model: str) -> None:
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
