"""metrics.jsonl: a line for each logged step, and one for each evaluation."""

import contextlib
import json
from pathlib import Path
from typing import Any

from erniekit.files import write_text


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, entry: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")

    def latest(self) -> dict[str, Any]:
        """The last value under each name."""
        return {name: value for entry in self._entries() for name, value in entry.items()}

    def forget_after(self, step: int, total: int) -> None:
        """Drop the lines that a run which goes on from `step` will write again."""
        # The last evaluation comes after the last step's checkpoint, and the others before theirs.
        last_evaluated = step - (step >= total)
        kept = [
            json.dumps(entry) + "\n"
            for entry in (self._entries() if step else ())
            if entry["step"] <= (step if "loss" in entry else last_evaluated)
        ]
        write_text(self.path, "".join(kept))

    def _entries(self) -> list[dict[str, Any]]:
        """Without a line that a kill or a power cut spoilt, which is no reason to lose the run."""
        entries = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with contextlib.suppress(ValueError):
                entries.append(json.loads(line))
        return entries
