"""Jobs side by side, each with cores of its own. Paddle computes all but products on one thread."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import paddle
from paddle import Tensor

from erniekit.ops.cpu import mkl

_MOST_WORKERS = 8


def most_workers() -> int:
    return min(mkl.library().MKL_Get_Max_Threads(), _MOST_WORKERS)


def on_threads(compute: Callable[[Any], Tensor], jobs: Sequence[Any], workers: int) -> list[Tensor]:
    """Without gradients. The number of workers changes the results' rounding."""
    share = mkl.library().MKL_Get_Max_Threads() // workers

    def run(job: Any) -> Tensor:
        mkl.library().MKL_Set_Num_Threads_Local(share)
        with paddle.no_grad():
            return compute(job)

    return list(_pool(os.getpid(), workers).map(run, jobs))


@cache
def _pool(process: int, workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "computing")
