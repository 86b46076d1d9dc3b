"""`erniekit chat`: stream a model's answers."""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from erniekit.cli import generating, typed
from erniekit.cli import options as shared
from erniekit.cli.generating import as_text, say
from erniekit.data.formats.conversation import Conversation, Message
from erniekit.data.formats.fields import Fields
from erniekit.data.formats.images import listed_images, with_images
from erniekit.data.formats.tools import tool_names, tools_of
from erniekit.data.samples.prompts import build_prompt
from erniekit.data.sources.records import parse_json
from erniekit.errors import ConfigError, DataError
from erniekit.inference.engine import Responder
from erniekit.inference.request import GenerationRequest
from erniekit.utils.text import printable, some_of

if TYPE_CHECKING:
    from erniekit.inference.scheduler import Scheduler


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("--prompt", help="answer this once, and exit")
    parser.add_argument(
        "--tools", help="a JSON list of tools, or its file; default: those of all training rows"
    )
    parser.add_argument(
        "--image", action="append", default=[], help="goes with the first message; may be repeated"
    )
    generating.add_sampling(parser)


def run(options: argparse.Namespace) -> None:
    target = shared.target_of(options)
    generating.check_one_process("chat", options, target)
    sampling, responder = (
        generating.sampling_of(options, target),
        generating.responder_of(options, target),
    )
    talk = Conversation([], _tools(options.tools, responder))
    processor = responder.preprocessor.processor
    marks = _add_images(talk, options.image, responder)
    # What the template cannot take is refused before the weights load.
    build_prompt(dataclasses.replace(talk, messages=[Message("user", marks + "?")]), processor)
    say(f"Model: {responder.model}, on {responder.device}. Loading the weights ...")
    batcher = responder.load(1)
    if options.prompt is None:
        typed.introduce()
    while options.prompt is None or not talk.messages:
        if not _add_input(talk, options.prompt):
            return
        if marks and len(talk.messages) == 1:
            talk.messages = with_images(talk, [*marks]).messages
        row = responder.row(build_prompt(talk, processor), sampling, len(talk.messages))
        if row.prompt_length > (context := responder.files.context):
            say(
                f"Warning: the conversation has {row.prompt_length:,} tokens, and the model was "
                f"made for {context:,.0f} (max_position_embeddings). Start a new, shorter one."
            )
        with responder.computing():
            _show(row, batcher)
        talk.messages.append(_as_message(row, len(talk.messages)))


def _tools(given: str | None, responder: Responder) -> list[Any]:
    if given is None:
        if tools := responder.usual.get("tools"):
            say(f"The model has the training rows' tools: {some_of(map(str, tool_names(tools)))}.")
        elif "tools" in responder.usual:
            say("The training rows differed in their tools. --tools gives some.")
        return tools or []
    try:
        is_json = given.lstrip()[:1] in ("", "[", "{")
        text = given if is_json else Path(given).expanduser().read_text("utf-8-sig")
        tools = tools_of(Fields({"tools": parse_json(text.strip() or "[]", "It")}))
    except (DataError, UnicodeError) as error:
        raise ConfigError(f"--tools: {error}") from None
    if tools:
        responder.form.check_reads_calls()
    return tools


def _add_images(talk: Conversation, given: list[str], responder: Responder) -> str:
    """Gives the conversation these images, and returns their marks."""
    if not given:
        return ""
    if not (image_inputs := responder.preprocessor.processor.image_inputs):
        raise ConfigError(f"--image: {responder.model.base} takes no images. Use a vision model.")
    fields = Fields({"images": given}, talk.notes)
    marks = listed_images(fields)
    talk.images = [
        image_inputs.image_loader.anchored(one, Path()) for one in talk.notes.images or ()
    ]
    return "".join(marks)


def _add_input(talk: Conversation, prompt: str | None) -> bool:
    """The user's message, or a result for each call. False at the end of the input."""
    calls = talk.messages[-1].tool_calls if talk.messages else ()
    for call in calls or [None]:
        label = printable(f"{call['name']} returns> ") if call else "> "
        if (text := typed.message(label) if prompt is None else prompt) is None:
            return False
        labels = {"name": call["name"], "tool_call_id": call["id"]} if call else None
        talk.messages.append(Message("tool" if call else "user", as_text(text), labels=labels))
    return True


def _show(row: GenerationRequest, batcher: "Scheduler") -> None:
    batcher.add(row)
    shown = 0
    while not row.finish_reason:
        batcher.step()
        text = row.written()
        print(printable(text[shown:]), end="", flush=True)
        shown = len(text)
    print()


def _as_message(row: GenerationRequest, place: int) -> Message:
    reply = row.reply()
    if not (row.tools and reply.tool_calls):
        return Message("assistant", reply.text, reasoning=reply.reasoning)
    calls = (call | {"id": f"c{place:04}{n:04}"} for n, call in enumerate(reply.tool_calls))
    return Message("assistant", reply.content, reasoning=reply.reasoning, tool_calls=tuple(calls))
