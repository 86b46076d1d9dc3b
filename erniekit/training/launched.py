"""The processes that `launch` starts.

COMMAND launcher JOB CALLER [flags of Paddle's launcher]
COMMAND rank JOB LAUNCHER
"""

import os
import shutil
import signal
import sys
import traceback

from erniekit import distributed
from erniekit.device import import_paddle
from erniekit.errors import ErnieKitError, Interrupted
from erniekit.processes import exit_with, kill_descendants, leave
from erniekit.signals import STOP_SIGNALS
from erniekit.training.events import Voice
from erniekit.training.job import Job
from erniekit.training.stopping import Stop

# Python looks for modules in the working directory first, which may be a folder from anyone.
COMMAND = [
    sys.executable,
    "-c",
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from erniekit.training.launched import main; main()",
]


def _launcher(job: Job, caller: int, *flags: str) -> None:
    """Paddle's own, but it clears up after a caller that was killed."""

    def clear_up() -> None:
        kill_descendants(os.getpid())
        shutil.rmtree(job.folder, ignore_errors=True)

    exit_with(caller, clear_up)
    import_paddle()
    from paddle.distributed.launch.main import launch

    sys.argv[1:] = [*flags, *COMMAND, "rank", str(job.folder), str(os.getpid())]
    launch()


def _rank(job: Job, launcher: int) -> None:
    exit_with(launcher)
    local_rank = distributed.local_rank()
    outcome: object
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        import_paddle()
        from erniekit.training.session import run_here

        voice = Voice(job.send if local_rank == 0 else lambda _: None)
        outcome = run_here(job.get("config"), voice, Stop())
    except (ErnieKitError, OSError) as error:
        outcome = error
    except KeyboardInterrupt:
        outcome = Interrupted("Interrupted. Run the same command again to go on.", signal.SIGINT)
    except Exception:
        outcome = RuntimeError(f"Rank {distributed.rank()} failed:\n{traceback.format_exc()}")
    # Paddle's launcher does not say which rank failed, nor how.
    job.put(f"outcome.{local_rank}", outcome)
    leave(int(isinstance(outcome, Exception)))


def main() -> None:
    role, folder, parent, *rest = sys.argv[1:]
    (_launcher if role == "launcher" else _rank)(Job(folder), int(parent), *rest)
