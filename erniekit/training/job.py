"""The temporary folder through which a caller and the ranks that it started talk."""

import dataclasses
import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from erniekit.training.events import Event


class Job:
    """The folder is private to the user, and both sides run the same code, so pickles are safe."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.launcher_log = self.folder / "launcher"
        self._events = self.folder / "events"
        self._read_bytes: dict[Path, int] = {}

    def log_of(self, local_rank: int) -> Path:
        """Paddle's launcher sends the rank's output here."""
        return self.folder / f"workerlog.{local_rank}"

    def put(self, name: str, value: Any) -> None:
        partial = self.folder / f"{name}.partial"
        partial.write_bytes(pickle.dumps(value))
        partial.rename(self.folder / name)

    def get(self, name: str) -> Any:
        path = self.folder / name
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def send(self, event: Event) -> None:
        fields = {field.name: getattr(event, field.name) for field in dataclasses.fields(event)}
        del fields["stop"]
        with self._events.open("a") as file:
            file.write(json.dumps(fields) + "\n")

    def new_events(self) -> Iterator[Event]:
        return (Event(**json.loads(line)) for line in self.new_lines(self._events).splitlines())

    def new_lines(self, path: Path) -> str:
        """The whole lines that have been added since the last call."""
        if not path.exists():
            return ""
        with path.open("rb") as file:
            file.seek(start := self._read_bytes.get(path, 0))
            lines, end, _ = file.read().rpartition(b"\n")
        self._read_bytes[path] = start + len(lines + end)
        return (lines + end).decode(errors="replace")
