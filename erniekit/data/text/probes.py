"""What a chat template can express, found by rendering small conversations."""

import json
import re
from functools import cached_property
from typing import Any

from erniekit.data.rows.thinking import THINK_CLOSE, THINK_OPEN
from erniekit.data.text.template import ChatTemplate
from erniekit.errors import DataError

QUESTION = {"role": "user", "content": "QuestionProbe"}
ANSWER = {"role": "assistant", "content": "AnswerProbe"}
TOOL = {
    "type": "function",
    "function": {
        "name": "tool_probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}
_CALL = {"name": "call_probe", "arguments": {"key": "value_probe"}}


# The variables by which templates switch thinking on.
_SWITCHES = ({"enable_thinking": True}, {"thinking": True}, {"thinking_mode": "thinking"})


class Probes:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.exchange = self.render([QUESTION, ANSWER])
        before_answer = self.exchange.partition(ANSWER["content"])[0]
        asking = self.render([QUESTION], prompt=True)
        #: What the generation prompt adds to the history.
        self.opening = asking.removeprefix(self.render([QUESTION]))
        added = asking[len(before_answer) :] if asking.startswith(before_answer) else ""
        #: An empty thought in other tags than the usual, which only the generation prompt has.
        self.empty_thought = added if added.strip() and "think>" not in added else ""

    def has_thought(self, prompt: str) -> bool:
        """Whether the prompt leaves no room for reasoning, as when thinking is switched off."""
        ending = prompt[-32:].rstrip()
        return ending.endswith(THINK_CLOSE) or prompt.endswith(self.empty_thought or "\0")

    @property
    def shows_reasoning(self) -> bool:
        return bool(self.reasoning_key) or self.keeps_inline_reasoning

    @cached_property
    def shows_tools(self) -> bool:
        return "tool_probe" in self.render([QUESTION], [TOOL])

    @cached_property
    def rendered_picture(self) -> str:
        parts = [{"type": "image"}, {"type": "text", "text": QUESTION["content"]}]
        return self.render([{**QUESTION, "content": parts}])

    @cached_property
    def spacing(self) -> str:
        """What the template writes between a prompt and its answer."""
        before = self.exchange.partition(ANSWER["content"])[0]
        between = before.removeprefix(self.render([QUESTION], prompt=True))
        return between if between.isspace() else ""

    @cached_property
    def wrapper(self) -> tuple[str, str]:
        """The tags around an answer's words, such as <response>, each with its inner spacing."""
        found = re.search(rf"(<(\w+)>\s*){ANSWER['content']}(\s*</\2>)", self.exchange)
        prompt = self.render([QUESTION], prompt=True).rpartition(QUESTION["content"])[2]
        # A tag that the prompt opens, such as <assistant>, is around the whole turn.
        return (found[1], found[3]) if found and f"<{found[2]}>" not in prompt else ("", "")

    @cached_property
    def shows_names(self) -> bool:
        return "NameProbe" in self.render([{**QUESTION, "name": "NameProbe"}])

    @cached_property
    def thinking_switch(self) -> dict[str, Any]:
        """What a template that does not think by default needs, to leave room for reasoning."""
        if self.has_thought(self.render([QUESTION], prompt=True)):
            for switch in _SWITCHES:
                if not self.has_thought(self.render([QUESTION], prompt=True, variables=switch)):
                    return switch
        return {}

    @cached_property
    def rendered_reply(self) -> str:
        """A tool's reply with what stands just before it, or nothing if replies are left out."""
        reply = {"role": "tool", "content": "ReplyProbe", "tool_call_id": "probe0001"}
        calling = _calling(*self.call_style) if self.call_style else ANSWER
        before, found, _ = self.render([QUESTION, calling, reply], [TOOL]).partition("ReplyProbe")
        return before[-40:] + found if found else ""

    @cached_property
    def call_style(self) -> tuple[str | None, bool] | None:
        """What stands for no content beside a call, and whether arguments must be JSON text."""
        for style in (("", False), ("", True), (None, False), (None, True)):
            text = self.render([QUESTION, _calling(*style)], [TOOL])
            if "call_probe" in text and "value_probe" in text and "{'key'" not in text:
                return style
        return None

    @cached_property
    def reasoning_key(self) -> str | None:
        for key in ("reasoning_content", "thinking", "reasoning", "thoughts"):
            thinking = [QUESTION, {**ANSWER, key: "ThoughtProbe"}]
            if "ThoughtProbe" in self.render(thinking, variables=self.thinking_switch):
                return key
        return None

    @cached_property
    def keeps_inline_reasoning(self) -> bool:
        inline = {**ANSWER, "content": f"{THINK_OPEN}ThoughtProbe{THINK_CLOSE}AnswerProbe"}
        return "ThoughtProbe" in self.render([QUESTION, inline], variables=self.thinking_switch)

    def render(
        self, messages: list[Any], tools: Any = (), *, prompt: bool = False, variables: Any = None
    ) -> str:
        try:
            return self.template.render(messages, list(tools), variables, prompt=prompt)
        except DataError:
            return ""


def written_call(call: dict[str, Any], as_text: bool) -> dict[str, Any]:
    arguments = json.dumps(call["arguments"], ensure_ascii=False) if as_text else call["arguments"]
    prepared = {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
    return prepared | {"id": call["id"]} if "id" in call else prepared


def _calling(empty: str | None, as_text: bool) -> dict[str, Any]:
    call = written_call({**_CALL, "id": "probe0001"}, as_text)
    return {"role": "assistant", "content": empty, "tool_calls": [call]}
