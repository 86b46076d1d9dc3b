"""The answers so far of a `predict`, kept beside its output until that is written."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from erniekit.errors import ConfigError
from erniekit.files import json_lines, naming, try_lock, write_text

#: Version 1 has no `reading`.
PROGRESS_VERSION = 2


class Progress:
    """A header with the job's fingerprint, and then a line for each answer as it is finished."""

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.partial")
        #: By row number.
        self.answers: dict[int, dict[str, Any]] = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with try_lock(self.path.with_name(f".{self.path.name}.lock")) as is_held:
            if is_held is False:
                raise ConfigError(
                    f"Another command is writing {self.path}. Wait, or choose another --output."
                )
            yield

    def begin(self, fingerprint: str, reading: str) -> None:
        """Takes over the answers that the same job has left.

        `fingerprint` covers the tokens that are drawn, and `reading` how they become an answer.
        """
        header = {
            "format_version": PROGRESS_VERSION,
            "fingerprint": fingerprint,
            "reading": reading,
        }
        is_new = not (self.path.exists() and self.path.stat().st_size)
        stored: list[Any] = [header] if is_new else json_lines(self.path) or [None]
        first, *lines = stored
        if not (isinstance(first, dict) and first.keys() >= {"format_version", "fingerprint"}):
            raise ConfigError(
                f"{self.path} is in the way, and erniekit did not write it. Move it, or choose "
                "another --output."
            )
        if first["format_version"] == 1:
            first |= {"format_version": PROGRESS_VERSION, "reading": reading}
        if first != header and lines:
            raise ConfigError(
                f"{self.path} has answers for other rows, weights or settings. Put those back to "
                "go on, delete the file to start anew, or choose another --output."
            )
        self.answers = {line["row"]: line for line in lines}
        write_text(self.path, "".join(json.dumps(line) + "\n" for line in (header, *lines)))

    def add(self, row: int, answer: dict[str, Any]) -> None:
        self.answers[row] = answer | {"row": row}
        with naming(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.answers[row]) + "\n")
