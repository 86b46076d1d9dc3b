"""What helper processes need to know about this machine and their parent."""

import math
import os
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

#: Our launcher names a folder here, in which each rank leaves its exit code.
STATUS_VARIABLE = "ERNIEKIT_STATUS_DIR"


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "1")
    return min(cores or 1, 1 << 20 if quota == "max" else math.ceil(int(quota) / int(period)))


def leave(exit_code: int) -> NoReturn:
    """End a process of the command line, whose files are all closed by now."""
    local_rank = os.getenv("PADDLE_LOCAL_RANK")
    if local_rank is None:
        sys.exit(exit_code)
    # Paddle's launcher does not say which rank failed, nor how.
    if (folder := os.getenv(STATUS_VARIABLE)) and os.path.isdir(folder):
        Path(folder, f"status.{local_rank}").write_text(str(exit_code))
    sys.stdout.flush()
    sys.stderr.flush()
    # Skip the libraries' teardown: a crash in it would make the launcher fail a finished job.
    os._exit(exit_code)


def exit_with(pid: int) -> None:
    """End this process when that one ends, so that a `kill -9` leaves no orphan holding a lock."""
    import psutil

    def watch() -> None:
        try:
            watched = psutil.Process(pid)
            while watched.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
        except psutil.NoSuchProcess:
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
