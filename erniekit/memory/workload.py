"""What a run's packs ask of a model, counted on the real data."""

import itertools
from typing import NamedTuple

import numpy as np

from erniekit.data.batches.flat import Flat, flatten
from erniekit.data.batches.forest import lay_out
from erniekit.data.batches.plan import Entries
from erniekit.data.batches.stream import Stream
from erniekit.ops.cpu.blocks import attention_blocks

_MOST_PACKS, _MOST_POSITIONS = 256, 1 << 20


class Load(NamedTuple):
    """Of one pack, or of a batch."""

    positions: float
    labels: float
    #: Pairs of a query and a key under a dense mask, and in the largest of the CPU's blocks.
    dense_pairs: float
    block: float
    #: Of its pictures, and of its largest grid.
    patches: float = 0
    grid: float = 0

    @classmethod
    def of(cls, flat: Flat) -> "Load":
        blocks = [len(b.queries) * len(b.keys) for b in attention_blocks(flat.visible_until)]
        views = {one.view.key: one.view for one in flat.pictures}.values()
        grids = [rows * columns for view in views for rows, columns in view.layout.grids]
        of_text = len(flat.ids), len(flat.labels), len(flat.ids) ** 2, max(blocks)
        return cls(*of_text, sum(grids), max(grids, default=0))

    def within(self, max_seq_len: int) -> "Load":
        """About what the pack would be if it were cut to that length."""
        share = min(1, max_seq_len / self.positions)
        return Load(*np.multiply(self, share ** np.array([1, 1, 2, 1, 1, 0])))


class Workload:
    def __init__(self, stream: Stream, max_steps: int) -> None:
        """Looks at the first packs. If the run has more, its longest sequence is counted too."""
        dataset = stream.dataset
        self.max_seq_len: int = dataset.recipe.settings.max_seq_len
        count = min(_MOST_PACKS, max(1, _MOST_POSITIONS // self.max_seq_len))
        steps = itertools.islice(stream.steps(0), max_steps if max_steps > 0 else None)
        packs: list[Entries] = []
        #: In the largest step that is looked at.
        self.packs_per_step = 1
        for step in steps:
            packs += step.packs
            self.packs_per_step = max(self.packs_per_step, len(step.packs))
            if len(packs) > count:
                break
        self._packs = [Load.of(flatten(lay_out(dataset, [pack], 1))) for pack in packs[:count]]
        self._has_more = len(packs) > count
        #: With `packing_size`, a pack's length does not follow max_seq_len.
        self._is_cut = not stream.plan.packing_size
        if self._has_more:
            longest = max(s.index.branches["length"].max(initial=1) for s in dataset.sources)
            load = Load.of(Flat.of_sequence(np.zeros(longest, np.int64)))
            self._packs.append(load._replace(labels=min(longest, self._packs[0].labels)))

    def batches(self, batch_size: int, max_seq_len: int) -> list[Load]:
        """Those that are the largest in some respect."""
        loads = np.array(
            [pack.within(max_seq_len) if self._is_cut else pack for pack in self._packs]
        )
        largest = Load(*loads.max(axis=0))
        if self._has_more and batch_size > len(loads):
            loads *= batch_size / len(loads)
        sums = np.add.reduceat(loads, range(0, len(loads), batch_size))
        return [
            Load(*sums[row])._replace(block=largest.block, grid=largest.grid)
            for row in set(sums.argmax(axis=0))
        ]
