"""Starting Paddle's launcher for the user, and bringing its ranks' output to their terminal."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import erniekit
from erniekit import distributed
from erniekit.config import FinetuningArguments
from erniekit.data.batches.geometry import Geometry
from erniekit.device import accelerator_counts, cpu_environment, import_paddle, select_device
from erniekit.errors import ConfigError
from erniekit.processes import STATUS_VARIABLE, exit_with
from erniekit.training.journal import TERMINAL_VARIABLE

_PARENT_VARIABLE = "ERNIEKIT_PARENT"
_ENVIRONMENT = dict(os.environ)  # As the user gave it, before Paddle's import adds to it.


def ranks_to_start(run: FinetuningArguments) -> int | None:
    """Ranks for this node, or None if this process does the work itself."""
    if distributed.under_launcher():
        if _PARENT_VARIABLE in os.environ:
            exit_with(int(os.environ[_PARENT_VARIABLE]))
        return None
    if run.nproc_per_node == 1 and run.nnodes == 1:
        return None
    select_device(run.device)
    kind = import_paddle().get_device().partition(":")[0]
    cards = accelerator_counts().get(kind)
    ranks = run.nproc_per_node if isinstance(run.nproc_per_node, int) else cards or 1
    if cards is not None and ranks > cards:
        raise ConfigError(
            f"nproc_per_node is {ranks}, and {cards} {kind} cards are visible. "
            "Each rank needs its own: lower it, or use auto."
        )
    Geometry.of(run, 0, ranks * run.nnodes)
    return ranks if ranks * run.nnodes > 1 else None


def run_ranks(run: FinetuningArguments, ranks: int, command: list[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="erniekit-") as folder:
        logs = Path(folder)
        with (logs / "launcher").open("w") as launcher_log:
            launcher = subprocess.Popen(
                [*_launcher_command(run, ranks, logs), sys.executable, "-m", "erniekit", *command],
                env=_environment(run, ranks, logs),
                stdin=subprocess.DEVNULL,
                stdout=launcher_log,
                stderr=subprocess.STDOUT,
                # Ctrl-C must not reach the launcher, which would kill the ranks while they save.
                start_new_session=True,
            )
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: _signal_ranks(launcher, number))
        if run.nnodes > 1:
            print(f"Node {run.node_rank} of {run.nnodes} is joining at {run.master}.", flush=True)
        try:
            shown = _relay(launcher, logs / "workerlog.0")
        finally:
            if launcher.poll() is None:
                launcher.terminate()
        return _explain(logs, shown)


def _launcher_command(run: FinetuningArguments, ranks: int, logs: Path) -> list[str]:
    command = [sys.executable, "-m", "paddle.distributed.launch", "--log_dir", str(logs)]
    command += ["--nproc_per_node", str(ranks)]
    if run.nnodes > 1:
        command += ["--nnodes", str(run.nnodes), "--rank", str(run.node_rank)]
        command += ["--master", str(run.master)]
    return command + ["--host", "127.0.0.1"] * _is_one_machine(run)


def _is_one_machine(run: FinetuningArguments) -> bool:
    return run.nnodes == 1 or str(run.master).startswith(("127.", "localhost:"))


def _environment(run: FinetuningArguments, ranks: int, logs: Path) -> dict[str, str]:
    environment = cpu_environment(ranks) | _ENVIRONMENT
    environment |= {_PARENT_VARIABLE: str(os.getpid()), STATUS_VARIABLE: str(logs)}
    # The ranks must run this copy of the package, even where it is not installed.
    paths = [str(Path(erniekit.__file__).parents[1]), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    environment["PYTHONUNBUFFERED"] = "1"
    if sys.stderr.isatty():
        environment[TERMINAL_VARIABLE] = "1"
    if import_paddle().get_device() == "cpu":
        # With one of these set, even to nothing, the launcher takes the machine to have cards.
        for variable in ("CUDA_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES"):
            environment.pop(variable, None)
        if _is_one_machine(run):
            environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return environment


def _signal_ranks(launcher: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(launcher.pid)
        ranks = [child for child in process.children() if "erniekit" in child.cmdline()]
        for target in ranks or [process]:
            target.send_signal(number)


def _relay(launcher: subprocess.Popen[bytes], log: Path) -> bytes:
    """Copy the first rank's output until the job ends, and return the end of it."""
    position, recent = 0, b""
    while True:
        has_ended = launcher.poll() is not None
        if log.exists():
            with log.open("rb") as file:
                file.seek(position)
                news = file.read()
            sys.stdout.buffer.write(news)
            sys.stdout.flush()
            position, recent = position + len(news), (recent + news)[-20_000:]
        if has_ended:
            return recent
        time.sleep(0.1)


def _explain(logs: Path, shown: bytes) -> int:
    """Show the errors that the first rank did not, and return the job's exit code."""
    codes = {path.suffix: int(path.read_text() or 1) for path in logs.glob("status.*")}
    worker_logs = sorted(logs.glob("workerlog.*"))
    if codes and len(codes) >= len(worker_logs) and not any(codes.values()):
        return 0
    for log in (
        [log for log in worker_logs if log.suffix != ".0"] if worker_logs else [logs / "launcher"]
    ):
        lines = log.read_bytes().splitlines()[-30:]
        if lines and lines[-1].removeprefix(b"error: ")[-80:] not in shown:
            shown += b"\n".join(lines)
            print(f"From {log.name.replace('workerlog.', 'local rank ')}:", file=sys.stderr)
            print(b"\n".join(lines).decode(errors="replace"), file=sys.stderr)
    if silent := [log.suffix[1:] for log in worker_logs if log.suffix not in codes]:
        print(
            f"error: Local rank {', '.join(silent)} crashed or was killed. If nothing above says "
            "why, memory may have run out. Run the same command again to resume.",
            file=sys.stderr,
        )
    return max(codes.values(), default=1) or 1
