"""What a chat template can express and how it wants it, found by rendering small probes."""

import json
from functools import cached_property
from typing import Any

from erniekit.data.rows.conversation import Conversation, Message
from erniekit.data.text.encoder import THINK_CLOSE, THINK_OPEN, TextEncoder
from erniekit.data.text.template import ChatTemplate
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.errors import ConfigError, DataError

_QUESTION = {"role": "user", "content": "QuestionProbe"}
_ANSWER = {"role": "assistant", "content": "AnswerProbe"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "tool_probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}
_CALL = {"name": "call_probe", "arguments": {"key": "value_probe"}}


class Dialect:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self.template = template
        last = self._probe([_QUESTION, _ANSWER])
        if _QUESTION["content"] not in last or _ANSWER["content"] not in last:
            raise ConfigError(
                f"The chat template {template.name} does not render a plain question and answer. "
                "Set chat_template to chatml, or to a file that does."
            )
        followed = self._probe([_QUESTION, _ANSWER, _QUESTION], prompt=True)
        with_system = self._probe([{"role": "system", "content": "SystemProbe"}, _QUESTION])
        self._drops_system = bool(with_system) and "SystemProbe" not in with_system
        # Some vocabularies, like DeepSeek's, do not mark their role tokens as special.
        markers = [
            text
            for text in tokenizer.added_tokens
            if text[0] in "<[" and len(text) > 2 and text in last + followed + with_system
        ]
        self.encoder = TextEncoder(tokenizer, [*markers, THINK_OPEN, THINK_CLOSE])

        #: What the template writes after a last answer.
        self.closing = last.rpartition(_ANSWER["content"])[2]
        between = followed.partition(_ANSWER["content"])[2].partition(_QUESTION["content"])[0]
        self.end_of_turn = self._find_end_of_turn(between, tokenizer.stop_ids)
        #: The token that is trained after each answer.
        self.stop_id = tokenizer.stop_ids[0]
        # ERNIE separates turns with its `sep_token`, but generation stops on its end token.
        separators = (tokenizer.named_tokens.get("sep_token"), "<|end_of_sentence|>")
        if self.end_of_turn and self.end_of_turn not in separators:
            self.stop_id = self.encoder.controls[self.end_of_turn].id

    def prepare(self, conversation: Conversation) -> tuple[list[dict[str, Any]], list[Any]]:
        """The messages and tools as this template wants them, with quoted tokens made harmless."""
        if conversation.tools and not self._shows_tools:
            raise self.loses("the list of tools")
        messages = [self._message(message) for message in conversation.messages]
        return messages, self.encoder.quote(conversation.tools) if conversation.tools else []

    def loses(self, what: str) -> DataError:
        return DataError(
            f"The chat template {self.template.name} ignores {what}, so the model would learn "
            "from a row with a part missing. Set chat_template to chatml, which has tools and "
            "reasoning, or to a file."
        )

    def _think_block(self, message: Message) -> str:
        """The message's reasoning, written inline."""
        if message.typed_reasoning:
            before, _, rest = message.typed_reasoning.partition(THINK_OPEN)
            inside, _, after = rest.rpartition(THINK_CLOSE)
        else:
            before, inside, after = "", f"\n{message.reasoning}\n", "\n\n"
        return f"{before}{THINK_OPEN}{self.encoder.quote(inside)}{THINK_CLOSE}{after}"

    def _message(self, message: Message) -> dict[str, Any]:
        quote = self.encoder.quote
        prepared: dict[str, Any] = {"role": message.role, "content": quote(message.content)}
        if message.role == "system" and self._drops_system:
            raise self.loses("the system prompt")
        if message.role == "tool" and not self._shows_tool_replies:
            raise self.loses("tool replies")
        if message.labels:
            prepared |= quote(message.labels)
        if message.reasoning or message.typed_reasoning:
            if self._reasoning_key:
                prepared[self._reasoning_key] = quote(message.reasoning)
            elif self._keeps_inline_reasoning:
                prepared["content"] = self._think_block(message) + prepared["content"]
        if message.tool_calls:
            if self._call_style is None:
                raise self.loses("tool calls")
            empty, as_text = self._call_style
            prepared["content"] = prepared["content"] or empty
            prepared["tool_calls"] = [_call(quote(call), as_text) for call in message.tool_calls]
        return prepared

    def _find_end_of_turn(self, between: str, stop_ids: list[int]) -> str | None:
        closers = [c for c in self.encoder.controls_in(self.closing) if c != THINK_OPEN]
        # Phi-3 adds an end-of-text token after the last turn only. That one ends no turn.
        closers = [closer for closer in closers if closer in between] or closers
        stopping = [closer for closer in closers if self.encoder.controls[closer].id in stop_ids]
        return stopping[0] if stopping else closers[-1] if closers else None

    @cached_property
    def _shows_tools(self) -> bool:
        return "tool_probe" in self._probe([_QUESTION], [_TOOL])

    @cached_property
    def _shows_tool_replies(self) -> bool:
        reply = {"role": "tool", "content": "ReplyProbe", "tool_call_id": "probe0001"}
        calling = _calling(*self._call_style) if self._call_style else _ANSWER
        return "ReplyProbe" in self._probe([_QUESTION, calling, reply], [_TOOL])

    @cached_property
    def _call_style(self) -> tuple[str | None, bool] | None:
        """What stands for no content beside a call, and whether arguments must be JSON text."""
        for style in (("", False), ("", True), (None, False), (None, True)):
            text = self._probe([_QUESTION, _calling(*style)], [_TOOL])
            if "call_probe" in text and "value_probe" in text and "{'key'" not in text:
                return style
        return None

    @cached_property
    def _reasoning_key(self) -> str | None:
        for key in ("reasoning_content", "thinking", "reasoning"):
            if "ThoughtProbe" in self._probe([_QUESTION, {**_ANSWER, key: "ThoughtProbe"}]):
                return key
        return None

    @cached_property
    def _keeps_inline_reasoning(self) -> bool:
        inline = {**_ANSWER, "content": f"{THINK_OPEN}ThoughtProbe{THINK_CLOSE}AnswerProbe"}
        return "ThoughtProbe" in self._probe([_QUESTION, inline])

    def _probe(self, messages: list[Any], tools: Any = (), prompt: bool = False) -> str:
        try:
            return self.template.render(messages, list(tools), prompt=prompt)
        except DataError:
            return ""


def _call(call: dict[str, Any], as_text: bool) -> dict[str, Any]:
    arguments = json.dumps(call["arguments"], ensure_ascii=False) if as_text else call["arguments"]
    prepared = {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
    return prepared | {"id": call["id"]} if "id" in call else prepared


def _calling(empty: str | None, as_text: bool) -> dict[str, Any]:
    call = _call({**_CALL, "id": "probe0001"}, as_text)
    return {"role": "assistant", "content": empty, "tool_calls": [call]}
