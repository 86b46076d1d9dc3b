"""Messages from the standard input, where a paste is one message."""

import contextlib
import select
import sys

_FENCE = '"""'
_PASTE_SECONDS = 0.03


def introduce() -> None:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # Gives `input` line editing and a history.
        print(
            f"Type or paste a message, or type lines between two {_FENCE}. Ctrl-D ends the chat.",
            file=sys.stderr,
        )


def message(label: str) -> str | None:
    """The next that is not blank, or None at the end of the input."""
    with contextlib.suppress(EOFError):
        while True:
            lines = _fenced() if (first := _line(label)).strip() == _FENCE else _pasted(first)
            if any(map(str.strip, lines)):
                return "\n".join(lines).strip("\n")
    return None


def _fenced() -> list[str]:
    lines = []
    with contextlib.suppress(EOFError):
        while (line := _line("")).strip() != _FENCE:
            lines.append(line)
    return lines


def _pasted(first: str) -> list[str]:
    """At a terminal, lines that are there already were not typed one by one."""
    lines = [first]
    with contextlib.suppress(EOFError):
        while sys.stdin.isatty() and select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
            lines.append(_line(""))
    return lines


def _line(label: str) -> str:
    return input(label if sys.stdin.isatty() else "")
