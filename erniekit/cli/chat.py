"""`erniekit chat`: stream a model's answers."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

import numpy as np

from erniekit.cli import options as shared
from erniekit.data.rows.conversation import Conversation, Message, said
from erniekit.data.text.dialect import Dialect
from erniekit.data.text.template import ChatTemplate
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.data.text.vocabulary import as_list
from erniekit.device import take_device
from erniekit.errors import ConfigError, DataError
from erniekit.memory import exhaustion
from erniekit.messages import printable
from erniekit.runtime import Runtime


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("--prompt", help="answer this once, and exit")
    parser.add_argument("--system", help="default: the run's `system` setting")
    parser.add_argument("--max-new-tokens", type=shared.count, default=512, help="default: 512")
    parser.add_argument(
        "--temperature",
        type=float,
        default=0.0,
        help="default: 0, which is greedy; seed=N repeats a draw",
    )


def run(options: argparse.Namespace) -> None:
    model, config = shared.model_of(options)
    if not 0 <= options.temperature < float("inf"):
        raise ConfigError("--temperature must be 0 or more.")
    device = take_device(config.finetuning.device)
    tokenizer = Tokenizer(model.tokenizer)
    prompting = shared.prompting_of(model, config)
    variables = prompting.get("chat_template_kwargs", {}).items()
    template = ChatTemplate(tokenizer, config.data.chat_template, variables)
    dialect = Dialect(tokenizer, template, prompting.get("keep_special_tokens", ()))

    from erniekit.inference.generation import generate, stream_text
    from erniekit.models.store.files import ModelFiles
    from erniekit.models.store.tuned import load_merged

    files = ModelFiles(model.base)
    with exhaustion.explained(device):
        loaded = load_merged(files, model.adapter, Runtime.of(config.finetuning, device))
    # Without a seed, each call draws anew.
    random = np.random.default_rng(
        config.finetuning.seed if shared.is_given(options, "seed") else None
    )
    print(printable(f"Model: {model}, on {device}"), file=sys.stderr)
    system = prompting.get("system") if options.system is None else options.system
    messages = [Message("system", system)] if system else []
    for question in _typed_questions() if options.prompt is None else [options.prompt]:
        messages.append(Message("user", question.encode(errors="replace").decode()))
        prompt = dialect.template.render(*dialect.prepare(Conversation(messages)), prompt=True)
        ids = as_list(dialect.encoder.encode(prompt))
        if len(ids) > files.context:
            print(
                f"Warning: the conversation has {len(ids):,} tokens, and the model was made for "
                f"{files.context:,.0f} (max_position_embeddings). Start a new one, or shorten it.",
                file=sys.stderr,
            )
        tokens = generate(
            loaded,
            ids,
            {*tokenizer.stop_ids, dialect.stop_id},
            max_new_tokens=options.max_new_tokens,
            temperature=options.temperature,
            random=random,
        )
        answer = ""
        for text in stream_text(tokenizer, tokens):
            print(printable(text), end="", flush=True)
            answer += text
        print()
        try:
            messages.append(said("assistant", answer))
        except DataError:  # It was cut off within its reasoning.
            messages.append(Message("assistant", answer))


def _typed_questions() -> Iterator[str]:
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # Gives `input` line editing and a history.
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        try:
            line = input("> " if at_terminal else "")
        except EOFError:
            return
        if line.strip():
            yield line
