"""Pixels that are made ahead, in threads. Pillow and NumPy let others run meanwhile."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np
from numpy.typing import NDArray

from erniekit.data.pictures.processor import View
from erniekit.processes import usable_cores

_MOST_THREADS = 8

#: By a view's key.
Decoding = dict[bytes, Future[NDArray[np.float32]]]


def start_decoding(views: Iterable[View]) -> Decoding:
    distinct = {view.key: view for view in views}
    return {key: _threads(os.getpid()).submit(view.patches) for key, view in distinct.items()}


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS), "pictures")
