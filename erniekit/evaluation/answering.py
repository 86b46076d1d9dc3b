"""The model's own answers to held-out prompts, over all ranks."""

import itertools
from collections.abc import Callable, Sequence

from tqdm import tqdm

from erniekit import distributed
from erniekit.data.batches.stream import Stream
from erniekit.data.text.replies import Reply
from erniekit.evaluation.examples import Example
from erniekit.inference.batcher import Batcher
from erniekit.inference.rows import Row
from erniekit.inference.sampling import Sampling
from erniekit.models.model import Model
from erniekit.runtime import Runtime

_ROWS_AT_ONCE = 32
_STOPPING = 1 << 30


class Abandoned(Exception):
    """The ranks have agreed to stop, and so leave the answers unfinished."""


class Answering:
    def __init__(self, stream: Stream, runtime: Runtime) -> None:
        self._form, self._runtime = stream.dataset.recipe.maker.replies, runtime
        # So the cache fits where a training step's activations were.
        positions = stream.geometry.batch_size * stream.dataset.recipe.settings.max_seq_len
        self._most_tokens = positions * (2 if runtime.recompute else 12)

    def answers(
        self,
        model: Model,
        examples: Sequence[Example],
        max_new_tokens: int,
        wants_stop: Callable[[], bool] = bool,
    ) -> list[tuple[Reply, str]]:
        """Every rank calls this, and gets each greedy answer with its `finish_reason`."""

        def busiest(rows: int) -> int:
            if (most := distributed.largest(_STOPPING if wants_stop() else rows)) == _STOPPING:
                raise Abandoned
            return most

        # In this order, rows that begin alike are in the batch together.
        order = sorted(range(len(examples)), key=lambda n: examples[n].prompt.tobytes())
        own = order[distributed.rank() :: distributed.world_size()]
        sampling = Sampling(max_new_tokens=max_new_tokens)
        rows = (
            Row(examples[n].prompt.tolist(), sampling, self._form, n, (), examples[n].pictures)
            for n in own
        )
        finished = Batcher(model, _ROWS_AT_ONCE, self._most_tokens).answer(rows, busiest)
        with self._runtime.autocast():
            bar = tqdm(finished, "Answering", len(own), leave=False, disable=None, delay=1)
            found = [(row.number, vars(_reply_of(row)), row.finish_reason) for row in bar]
        everyones = sorted(itertools.chain.from_iterable(distributed.exchange(found)))
        return [(Reply(**reply), reason) for _, reply, reason in everyones]


def _reply_of(row: Row) -> Reply:
    """One row's overflow must not cost a run its result."""
    return Reply.plain("") if row.finish_reason == "error" else row.reply()
