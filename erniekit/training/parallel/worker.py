"""The processes that the launcher starts, and the folder through which they reach the caller."""

import dataclasses
import json
import os
import pickle
import shutil
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from erniekit.device import import_paddle
from erniekit.distributed import ParallelDims
from erniekit.errors import ErnieKitError, Interrupted
from erniekit.training.events import Event, EventEmitter, StopRequest
from erniekit.utils.process import STOP_SIGNALS, exit_with, kill_descendants, leave

# WAS-MODULE-DOC The temporary folder through which a caller and the ranks that it started talk.


class JobDir:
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


# WAS-MODULE-DOC The processes that `launch` starts.
#
# COMMAND launcher JOB CALLER [flags of Paddle's launcher]
# COMMAND rank JOB LAUNCHER


# Python looks for modules in the working directory first, which may be a folder from anyone.
COMMAND = [
    sys.executable,
    "-c",
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from erniekit.training.parallel.worker import main; main()",
]


def _launcher(job: JobDir, caller: int, *flags: str) -> None:
    """Paddle's own, but it clears up after a caller that was killed."""

    def clear_up() -> None:
        kill_descendants(os.getpid())
        shutil.rmtree(job.folder, ignore_errors=True)

    exit_with(caller, clear_up)
    import_paddle()
    from paddle.distributed.launch.main import launch

    sys.argv[1:] = [*flags, *COMMAND, "rank", str(job.folder), str(os.getpid())]
    launch()


def _rank(job: JobDir, launcher: int) -> None:
    exit_with(launcher)
    local_rank = ParallelDims.from_env().local_rank
    outcome: object
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        import_paddle()
        from erniekit.training.setup import run_here

        voice = EventEmitter(job.send if local_rank == 0 else lambda _: None)
        outcome = run_here(job.get("config"), voice, StopRequest())
    except (ErnieKitError, OSError) as error:
        outcome = error
    except KeyboardInterrupt:
        outcome = Interrupted("Interrupted. Run the same command again to go on.", signal.SIGINT)
    except Exception:
        outcome = RuntimeError(
            f"Rank {ParallelDims.from_env().rank} failed:\n{traceback.format_exc()}"
        )
    # Paddle's launcher does not say which rank failed, nor how.
    job.put(f"outcome.{local_rank}", outcome)
    leave(int(isinstance(outcome, Exception)))


def main() -> None:
    role, folder, parent, *rest = sys.argv[1:]
    (_launcher if role == "launcher" else _rank)(JobDir(folder), int(parent), *rest)
