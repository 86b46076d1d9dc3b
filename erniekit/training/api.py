"""`erniekit.train`. Importing it costs nothing: Paddle comes with the first call."""

import threading
from collections.abc import Iterable

from erniekit.checkpoint.resolve import result_or_base
from erniekit.config import Config
from erniekit.device import import_paddle
from erniekit.distributed import ParallelDims
from erniekit.errors import Interrupted
from erniekit.training.events import Callback, Callbacks, EventEmitter, RunResult, StopRequest
from erniekit.utils.process import CRASH_SIGNALS, preserve_signal_handlers

# Paddle's device, seed and default type belong to the whole process.
_ONE_AT_A_TIME = threading.RLock()


def train(config: Config, callbacks: Iterable[Callback] = ()) -> RunResult:
    """Do what `erniekit train` does: run, resume, or find the run finished.

    Each callback is called with every Event, in this thread, also where `nproc_per_node` starts
    ranks. A run that is asked to stop saves a checkpoint, and raises Interrupted.
    """
    if not isinstance(config, Config):
        raise TypeError("train takes a Config, as in train(load_config('configs/sft.yaml')).")
    stop = StopRequest()
    listeners = Callbacks(callbacks, stop.request)
    try:
        result = _train(config, listeners, stop)
    except Interrupted as stopped:
        if listeners.failure:
            raise listeners.failure from stopped
        raise
    finally:
        stop.pass_signals_on()
    if listeners.failure:
        raise listeners.failure
    return result


def _train(config: Config, callbacks: Callback, stop: StopRequest) -> RunResult:
    """Only evaluate, train in this process, or start ranks that train."""
    from erniekit.training.parallel.launcher import inherited_job_hidden, ranks_to_start, run_ranks

    with _ONE_AT_A_TIME, inherited_job_hidden(config.finetuning):
        dims = ParallelDims.from_env()
        # Under the user's own launcher, each node reports once.
        listener = callbacks if dims.local_rank == 0 else lambda _: None
        with preserve_signal_handlers(CRASH_SIGNALS):
            import_paddle()
        if not config.finetuning.do_train:
            from erniekit.training.evaluate_only import evaluate_only

            return evaluate_only(result_or_base(config), EventEmitter(listener))
        ranks = ranks_to_start(config.finetuning)
        if ranks is None:
            from erniekit.training.setup import run_training

            return run_training(config, listener, stop, dims)
    return run_ranks(ranks, config, listener, stop)
