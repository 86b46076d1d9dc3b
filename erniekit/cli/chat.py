"""`erniekit chat`: read messages from the standard input, and stream the model's answers."""

import argparse
import contextlib
import select
import sys

from erniekit.cli import generating
from erniekit.cli import options as shared
from erniekit.cli.generating import print_note, valid_text
from erniekit.commands.serve_model import ChatSession
from erniekit.utils.text import printable

_FENCE = '"""'
_PASTE_SECONDS = 0.03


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
    target = generating.get_target(options)
    session = ChatSession(target, tools=options.tools, images=options.image, on_note=print_note)
    if options.prompt is not None:
        _print_answer(session, [options.prompt])
        return
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # Gives `input` line editing and a history.
        print_note(
            f"Type or paste a message, or type lines between two {_FENCE}. Ctrl-D ends the chat."
        )
    with contextlib.suppress(EOFError):
        while True:
            labels = [printable(f"{call['name']} returns> ") for call in session.pending_calls]
            _print_answer(session, [_read_message(label) for label in labels or ["> "]])


def _print_answer(session: ChatSession, texts: list[str]) -> None:
    session.send(
        *map(valid_text, texts), on_text=lambda text: print(printable(text), end="", flush=True)
    )
    print()


def _read_message(label: str) -> str:
    """Read the next message that is not blank: a line, a paste, or lines between two fences."""
    while True:
        first = _read_line(label)
        lines = _read_fenced() if first.strip() == _FENCE else _read_pasted(first)
        if any(map(str.strip, lines)):
            return "\n".join(lines).strip("\n")


def _read_fenced() -> list[str]:
    lines = []
    with contextlib.suppress(EOFError):
        while (line := _read_line("")).strip() != _FENCE:
            lines.append(line)
    return lines


def _read_pasted(first: str) -> list[str]:
    """Add the lines that are waiting at a terminal already, and so were not typed one by one."""
    lines = [first]
    with contextlib.suppress(EOFError):
        while sys.stdin.isatty() and select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
            lines.append(_read_line(""))
    return lines


def _read_line(label: str) -> str:
    return input(label if sys.stdin.isatty() else "")
