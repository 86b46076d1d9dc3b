"""Jobs side by side, each with cores of its own. Paddle computes all but products on one thread."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import paddle

from erniekit.cpu import bundled, onednn
from erniekit.ops.cpu import mkl

_MOST_WORKERS = 8

Job = TypeVar("Job")
Result = TypeVar("Result")


def most_workers() -> int:
    return min(mkl.library().MKL_Get_Max_Threads(), _MOST_WORKERS) if mkl.library() else 1


def dealt(jobs: Sequence[Job], cost: Callable[[Job], float]) -> list[list[Job]]:
    """A hand for each worker. Dealing beforehand makes a run repeat to the bit."""
    hands: list[list[Job]] = [[] for _ in range(min(most_workers(), len(jobs)))]
    totals = [0.0] * len(hands)
    for job in sorted(jobs, key=cost, reverse=True):
        lightest = totals.index(min(totals))
        hands[lightest].append(job)
        totals[lightest] += cost(job)
    return hands


def on_threads(compute: Callable[[Job], Result], jobs: Sequence[Job], workers: int) -> list[Result]:
    """Without gradients. The number of workers changes the results' rounding."""
    if workers == 1:
        with paddle.no_grad():
            return list(map(compute, jobs))
    share = mkl.library().MKL_Get_Max_Threads() // workers

    def run(job: Job) -> Result:
        mkl.library().MKL_Set_Num_Threads_Local(share)
        # oneDNN is linked to GNU's OpenMP, and yet runs on Intel's where Paddle has loaded that.
        for library in filter(None, (onednn(), bundled("libiomp5.so"))):
            library.omp_set_num_threads(share)
        with paddle.no_grad():
            return compute(job)

    return list(_pool(os.getpid(), workers).map(run, jobs))


@cache
def _pool(process: int, workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "computing")
