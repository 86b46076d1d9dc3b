"""A record as something to ask a model: its prompt's tokens, and the answer if it has one."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from erniekit.data.formats import parsers
from erniekit.data.formats.conversation import Conversation, Document, Message, Preference
from erniekit.data.formats.fields import UnknownFields
from erniekit.data.images.placeholders import ImageSpan
from erniekit.data.processor import Processor
from erniekit.data.samples.builder import Parsed
from erniekit.data.samples.loss_masks import asked
from erniekit.data.samples.preprocessor import Preprocessor
from erniekit.data.sources.containers import Reading
from erniekit.data.sources.records import Record
from erniekit.data.tokenization.renderer import NotRendered
from erniekit.data.tokenization.replies import Reply
from erniekit.data.tokenization.vocabulary import Ids, as_ids, as_list
from erniekit.errors import DataError

_EMPTY = "The prompt is empty. Fill it in or remove the row."
_PROMPT_COLUMNS = {"prompt", "question", "query", "instruction", "input", "src"}


class Prompt(NamedTuple):
    prompt: Ids
    reference: Reply | None = None
    tools: Sequence[Any] = ()
    #: `prompt` has their stamps.
    images: Sequence[ImageSpan] = ()


def build_prompt(parsed: Parsed, processor: Processor) -> Prompt:
    """For the row's last answer, or for a new one where it ends with none."""
    try:
        if isinstance(parsed, Document):
            return _continuation(parsed, processor)
        return _next_turn(parsed.chosen if isinstance(parsed, Preference) else parsed, processor)
    except NotRendered as error:
        ability = "call tools" if "tool" in error.what else "be given that"
        raise DataError(
            f"This model cannot {ability}: its chat template has no place for {error.what}. Leave "
            "that out, or use a model that was tuned with it."
        ) from None
    finally:
        processor.encoder.forget()


def _continuation(document: Document, processor: Processor) -> Prompt:
    text = document.text if document.prompt is None else document.prompt
    ids = as_ids(processor.tokenizer.document_start) + processor.encoder.encode(
        processor.encoder.quote(text)
    )
    if not ids:
        raise DataError(_EMPTY)
    return Prompt(ids, None if document.prompt is None else Reply.plain(document.text))


def _next_turn(conversation: Conversation, processor: Processor) -> Prompt:
    messages = [*conversation.messages]
    last = messages[-1] if messages and messages[-1].role == "assistant" else None
    if last and not (last.content.strip() or last.tool_calls):
        last = None
        messages.pop()
    history = messages[: -1 if last else None]
    if not any(message.content.strip() for message in history) or _ends_in_silence(history):
        raise DataError(_EMPTY)
    whole = processor.with_system(dataclasses.replace(conversation, messages=messages))
    prompt, written = asked(whole, processor.renderer)
    images: Sequence[ImageSpan] = ()
    if image_inputs := processor.image_inputs:
        prompt, images = image_inputs.stamped(
            prompt, image_inputs.views_before(whole, len(whole.messages))
        )
    if last is None or not last.trained or conversation.is_good is False:
        return Prompt(prompt, None, conversation.tools, images)
    in_thought = processor.reply_parser.opens_thought(as_list(prompt))
    text = processor.reply_parser.read(written, in_thought).text if written else last.content
    calls = [{"name": call["name"], "arguments": call["arguments"]} for call in last.tool_calls]
    content = processor.renderer.without_wrapper(last.content)
    reference = Reply(text=text, reasoning=last.reasoning, content=content, tool_calls=calls)
    return Prompt(prompt, reference, conversation.tools, images)


def _ends_in_silence(history: list[Message]) -> bool:
    return history[-1].role == "user" and not history[-1].content.strip()


class PromptParser:
    """Reads rows as a recipe does, and also those of other stages and those without an answer."""

    def __init__(self, preprocessor: Preprocessor, *, is_strict: bool) -> None:
        """Clients send answers back with keys of their own, which only a strict one refuses."""
        preprocessor = dataclasses.replace(preprocessor, refuses_unread_fields=is_strict)
        self.processor = preprocessor.processor
        others: list[Any] = [parsers.parse_conversation, parsers.parse_preference]
        kinds = (
            [*others, parsers.parse_prompt] if preprocessor.task.uses_template else [_parse_start]
        )
        tasks = (dataclasses.replace(preprocessor.task, parse=parse) for parse in kinds)
        self._preprocessors = [
            preprocessor,
            *(dataclasses.replace(preprocessor, task=task) for task in tasks),
        ]

    @property
    def reading(self) -> Reading:
        reading, columns = self._preprocessors[0].reading, self._preprocessors[0].columns

        def strength(names: Iterable[str]) -> int:
            names = list(names)
            has_prompt = any(columns.as_ours(name).lower() in _PROMPT_COLUMNS for name in names)
            return max(reading.headers.strength(names), has_prompt)

        return reading._replace(headers=reading.headers._replace(strength=strength))

    def parse(
        self, record: Record, row_format: str = "auto", folder: Path = Path()
    ) -> list[Parsed]:
        faults = []
        for form, preprocessor in itertools.product(
            dict.fromkeys([row_format, "auto"]), self._preprocessors
        ):
            try:
                return preprocessor.parse(record, form, set(), folder)
            except DataError as fault:
                faults.append(fault)
        # A row without an answer looks unknown to the first, which then has nothing to say.
        raise faults[-1 if isinstance(faults[0], UnknownFields) else 0]


def _parse_start(record: Any) -> Document:
    """A lone prompt, for a model that continues plain text."""
    *others, last = parsers.parse_prompt(record).messages
    if others:
        raise DataError("This is a conversation, not one text. Set stage: SFT.")
    return Document(last.content)
