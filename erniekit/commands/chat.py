"""`ChatSession`: a conversation with a model, with its history, tools and images."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from erniekit.data.formats.conversation import Conversation, Message
from erniekit.data.formats.fields import Fields
from erniekit.data.formats.images import listed_images, with_images
from erniekit.data.formats.tools import read_tools, tool_names
from erniekit.data.samples.prompts import build_prompt
from erniekit.data.sources.records import parse_json
from erniekit.errors import ConfigError, DataError
from erniekit.inference.engine import (
    Answer,
    Engine,
    EngineConfig,
    PromptTooLong,
)
from erniekit.inference.targets import ModelLoader, NoteCallback, PathLike, Target, ignore_note
from erniekit.utils.text import counted, some_of


class ChatSession:
    """A conversation with a model, as `erniekit chat` holds it. It never runs a tool.

    `tools` is a list of tools, its JSON or its file, and by default those of all training rows.
    `images` go with the first message. `settings` are sampling options and YAML keys.
    """

    def __init__(
        self,
        target: PathLike | Target,
        *,
        config: PathLike | None = None,
        tools: list[Any] | str | None = None,
        images: Sequence[Any] = (),
        on_note: NoteCallback = ignore_note,
        **settings: Any,
    ) -> None:
        target = Target.for_generation(target, settings, config)
        target.check_one_process("chat")
        self._sampling, self._on_note = target.sampling_params(), on_note
        self._sampling.check_unused("chat", "n")
        loader = ModelLoader(target, on_note)
        engine_config = EngineConfig(batch_size=1, max_model_len=loader.context_length)
        self._engine = Engine.from_loader(loader, engine_config)
        self._conversation = Conversation([], self._choose_tools(tools, loader))
        self._image_marks = self._add_images(images, loader) if images else ""
        # What the template cannot take is refused before the weights load.
        trial = [Message("user", self._image_marks + "?")]
        conversation = dataclasses.replace(self._conversation, messages=trial)
        self._engine.compile_constraint(
            build_prompt(conversation, loader.processor), self._sampling
        )
        self._engine.load()

    @property
    def messages(self) -> list[Message]:
        """The history so far."""
        return self._conversation.messages

    @property
    def pending_calls(self) -> Sequence[dict[str, Any]]:
        """The last answer's tool calls, whose results the next `send` must give."""
        return self.messages[-1].tool_calls if self.messages else ()

    def send(self, *texts: str, on_text: Callable[[str], object] | None = None) -> Answer:
        """Answer the user's message, or one result for each pending call, and add to the history.

        `on_text` gets the answer in pieces as it is generated, with its reasoning. After an error,
        the history is as it was.
        """
        conversation = self._with_input(texts)
        engine, position = self._engine, len(conversation.messages)
        prompt = build_prompt(conversation, engine.processor)
        try:
            engine.check_length(prompt, new_tokens=0)
        except PromptTooLong as error:
            self._on_note(
                f"Warning: the conversation has {error.length:,} tokens, and the model was made "
                f"for {error.limit:,.0f} (max_position_embeddings). Start a new, shorter one."
            )
        [request], shown = engine.build_requests(prompt, self._sampling, position), 0
        with engine.computing(), engine.submitted([request]):
            while not request.finish_reason:
                engine.step()
                if on_text:
                    text = request.text_with_reasoning()
                    on_text(text[shown:])
                    shown = len(text)
        answer = Answer.from_request(request)
        self._conversation.messages = [*conversation.messages, self._as_message(answer, position)]
        return answer

    def _with_input(self, texts: Sequence[str]) -> Conversation:
        """Return a copy of the conversation with the user's message, or the calls' results."""
        calls = self.pending_calls
        if len(texts) != (len(calls) or 1):
            wanted = counted(len(calls), "tool result") if calls else "one message"
            raise TypeError(f"send takes {wanted} now, and got {len(texts)}.")
        added = [
            Message("tool", text, labels={"name": call["name"], "tool_call_id": call["id"]})
            for call, text in zip(calls, texts)
        ] or [Message("user", texts[0])]
        conversation = dataclasses.replace(self._conversation, messages=[*self.messages, *added])
        if self._image_marks and not self.messages:
            conversation.messages = with_images(conversation, [*self._image_marks]).messages
        return conversation

    def _as_message(self, answer: Answer, position: int) -> Message:
        """Without tools in the conversation, what looks like a call stays text."""
        if not (self._conversation.tools and answer.tool_calls):
            return Message("assistant", answer.text, reasoning=answer.reasoning)
        calls = tuple(c | {"id": f"c{position:04}{n:04}"} for n, c in enumerate(answer.tool_calls))
        return Message("assistant", answer.content, reasoning=answer.reasoning, tool_calls=calls)

    def _choose_tools(self, given: list[Any] | str | None, loader: ModelLoader) -> list[Any]:
        if given is None:
            if tools := loader.prompt_defaults.get("tools"):
                names = some_of(map(str, tool_names(tools)))
                self._on_note(f"The model has the training rows' tools: {names}.")
            elif "tools" in loader.prompt_defaults:
                self._on_note("The training rows differed in their tools. --tools gives some.")
            return tools or []
        try:
            if isinstance(given, str):
                is_json = given.lstrip()[:1] in ("", "[", "{")
                text = given if is_json else Path(given).expanduser().read_text("utf-8-sig")
                given = parse_json(text.strip() or "[]", "It")
            tools = read_tools(Fields({"tools": given}))
        except (DataError, UnicodeError) as error:
            raise ConfigError(f"--tools: {error}") from None
        if tools:
            loader.processor.reply_parser.check_parses_tool_calls()
        return tools

    def _add_images(self, images: Sequence[Any], loader: ModelLoader) -> str:
        """Give the conversation these images, and return the marks that stand for them in text."""
        if not (image_inputs := loader.processor.image_inputs):
            raise ConfigError(f"--image: {loader.paths.base} takes no images. Use a vision model.")
        notes = self._conversation.notes
        marks = listed_images(Fields({"images": images}, notes))
        self._conversation.images = [
            image_inputs.image_loader.resolve_reference(image, Path())
            for image in notes.images or ()
        ]
        return "".join(marks)
