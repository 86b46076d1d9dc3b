"""The plan: every epoch's packs in order. It is the same on every rank, and sharded last."""

import gc
import itertools
import math
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.data.batching import mixing, packing
from erniekit.data.index.dataset import Dataset
from erniekit.data.index.eval_split import image_keys
from erniekit.data.index.format import TABLES

#: Samples that are packed together. Only the windows that are asked for are ever packed.
WINDOW = 16384
#: Under `samples_per_step`, up to this many samples with the same images follow each other.
_SAMPLES_PER_IMAGE = 4

#: A stored position means something only in its own version, so every version stays. Version 1
#: shares little of a deep tree, and may train a copy of a row that another source holds out.
#: Version 2 may train an image that is held out beside others.
VERSION = 3

#: One piece in its pack.
ENTRY = np.dtype(
    [
        ("sample", "<i8"),
        ("digest", "<u8"),
        ("source", "<i4"),
        ("opens_sample", "?"),  # True for one piece of each sample, so that samples count once.
        ("shared", "<i4"),  # Positions that it shares with the piece before it.
        *TABLES["pieces"].descr,
    ]
)
Entries = NDArray[Any]


def count_entries(entries: Entries) -> Counter[str]:
    """Count samples, trained `tokens`, all `input_tokens`, and the `positions` to compute."""
    return Counter(
        samples=int(entries["opens_sample"].sum()),
        chosen_samples=int((entries["opens_sample"] & (entries["trained_chosen"] > 0)).sum()),
        tokens=int(entries["trained"].sum()),
        chosen_tokens=int(entries["trained_chosen"].sum()),
        input_tokens=int(entries["unshared_size"].sum()),
        positions=int(entries["size"].sum() - entries["shared"].sum()),
    )


class Window(NamedTuple):
    """A run of the epoch's samples that is packed together."""

    entries: Entries
    #: Pack n is `entries[bounds[n]:bounds[n + 1]]`.
    bounds: list[int]


class Landmark(NamedTuple):
    """A window, and the number of its first pack in the epoch."""

    window: int = 0
    first: int = 0


class Plan:
    """Orders and packs a data set's samples for every epoch, one window at a time, on demand."""

    def __init__(
        self,
        dataset: Dataset,
        *,
        seed: int,
        split: str,
        samples_per_step: int | None = None,
        version: int = VERSION,
    ) -> None:
        """Set the plan up. Evaluation takes every row once and in order, whatever the settings.

        With `samples_per_step`, each window is one step, so packing cannot move a sample to another
        step.
        """
        self.version = version
        self._split = split
        self._given_dataset = dataset
        if version < 3:
            dataset = dataset.split_as_in(version, split)
        self.dataset = dataset
        self.settings = dataset.preprocessor.settings
        self.seed = seed
        self.shuffle = self.settings.shuffle and split == "train"
        weights = [source.weight if split == "train" else None for source in dataset.sources]
        sizes = [len(source) for source in dataset.sources]
        self.quotas = mixing.quotas(sizes, weights, self.settings.mix_strategy)
        self._interleaves = self.settings.mix_strategy != "concat" and None not in weights
        #: Samples in a pack, where that is fixed.
        self.packing_size = self.settings.packing and self.settings.packing_size
        self.samples_per_step = samples_per_step if split == "train" else None
        self.window_size = self.samples_per_step or WINDOW + -WINDOW % (self.packing_size or 1)
        self.window_count = math.ceil(sum(self.quotas) / self.window_size)
        self._pack_counts: dict[tuple[int, int], int] = {}
        #: By epoch, the windows whose first packs are known.
        self._landmarks: dict[int, set[Landmark]] = {}
        self._lock = threading.RLock()  # Batches are prepared in a second thread.
        self._order = lru_cache(1)(self._make_order)
        self._window = lru_cache(2)(self._make_window)

    def identity(self) -> dict[str, Any]:
        """Return everything besides the data that decides which samples are in which pack.

        The keys, "the mix" too, are stored in reader states and are part of their fingerprint. So
        they must never be renamed, and a new key must be absent while its setting is unset.
        """
        return {
            "seed": self.seed if self.shuffle else None,
            "shuffle": self.shuffle,
            "packing": self.settings.packing,
            **({"packing_size": self.packing_size} if self.packing_size else {}),
            **({"samples_per_step": self.samples_per_step} if self.samples_per_step else {}),
            "share_prefixes": self.settings.share_prefixes,
            "max_seq_len": self.settings.max_seq_len,
            "eval_split": self.settings.eval_split,
            "the mix": [*self.quotas, self._interleaves and not self.shuffle],
        }

    def with_version(self, version: int) -> "Plan":
        """Return this plan as another version of the algorithm makes it."""
        return self._variant(self.samples_per_step, version)

    def with_samples_per_step(self, samples: int | None) -> "Plan":
        """Return this plan with another `samples_per_step`."""
        return self._variant(samples, self.version)

    def pack_count(self, epoch: int, most: float = math.inf) -> int:
        """Count an epoch's packs, up to `most`."""
        window, first = self.landmark(epoch, most)
        while window < self.window_count and first < most:
            window, first = self._next_landmark(epoch, Landmark(window, first))
        return int(min(first, most))

    def landmark(self, epoch: int, pack: float) -> Landmark:
        """Return the last known landmark at or before a pack."""
        with self._lock:
            known = self._landmarks.get(epoch, ())
            return max((mark for mark in known if mark.first <= pack), default=Landmark())

    def add_landmark(self, epoch: int, mark: Landmark) -> None:
        """Record a landmark, so that the windows before it need not be packed to get there."""
        with self._lock:
            self._landmarks.setdefault(epoch, set()).add(mark)

    def windows(self, epoch: int) -> Iterator[Window]:
        return (self._locked_window(epoch, number) for number in range(self.window_count))

    def packs(self, epoch: int, start: int = 0) -> Iterator[Entries]:
        """Yield the epoch's packs from number `start` on."""
        return itertools.chain.from_iterable(self.packs_by_window(epoch, start))

    def packs_by_window(self, epoch: int, start: int = 0) -> Iterator[list[Entries]]:
        mark = self.landmark(epoch, start)
        while mark.window < self.window_count:
            following = self._next_landmark(epoch, mark)
            if start < following.first:
                entries, bounds = self._locked_window(epoch, mark.window)
                spans = itertools.pairwise(bounds[max(0, start - mark.first) :])
                yield [entries[first:end] for first, end in spans]
            mark = following

    def packs_in(self, epoch: int, window: int) -> int:
        """Count a window's packs, packing it if that has not been done."""
        if (epoch, window) not in self._pack_counts:
            self._locked_window(epoch, window)
        return self._pack_counts[epoch, window]

    def _variant(self, samples_per_step: int | None, version: int) -> "Plan":
        if (samples_per_step, version) == (self.samples_per_step, self.version):
            return self
        return Plan(
            self._given_dataset,
            seed=self.seed,
            split=self._split,
            samples_per_step=samples_per_step,
            version=version,
        )

    def _next_landmark(self, epoch: int, mark: Landmark) -> Landmark:
        following = Landmark(mark.window + 1, mark.first + self.packs_in(epoch, mark.window))
        self.add_landmark(epoch, following)
        return following

    def _locked_window(self, epoch: int, number: int) -> Window:
        with self._lock, _gc_paused():
            return self._window(epoch, number)

    def _make_order(self, epoch: int) -> NDArray[np.int64]:
        order = mixing.epoch_order(
            self.dataset.members(),
            self.quotas,
            seed=self.seed,
            epoch=epoch,
            shuffle=self.shuffle,
            interleave=self._interleaves,
        )
        if self.samples_per_step and self.shuffle and self.dataset.has_images:
            # A step computes an image once, and a shuffle seldom puts its questions into one step.
            keys = np.concatenate([image_keys(source.index) for source in self.dataset.sources])
            return mixing.grouped(order, keys[order], _SAMPLES_PER_IMAGE)
        return order

    def _make_window(self, epoch: int, number: int) -> Window:
        entries = self._entries(self._order(epoch)[number * self.window_size :][: self.window_size])
        if self.packing_size:
            sample_starts = np.flatnonzero(entries["opens_sample"])
            bounds = [*sample_starts[:: self.packing_size].tolist(), len(entries)]
            if self.settings.share_prefixes:
                for start, end in itertools.pairwise(bounds):
                    order, shared = packing.sort_by_prefix(self._prefixes(entries[start:end]))
                    entries[start:end] = entries[start:end][order]
                    entries["shared"][start:end] = shared
        elif self.settings.packing:
            prefixes = self._prefixes(entries) if self.settings.share_prefixes else None
            packs, entries["shared"] = packing.pack(
                entries["size"].tolist(),
                prefixes,
                self.settings.max_seq_len,
                chains=self.version > 1,
            )
            packs.sort(key=min)
            if self.shuffle:
                shuffled = mixing.random_state(self.seed, epoch, number).permutation(len(packs))
                packs = [packs[place] for place in shuffled]
            entries = entries[list(itertools.chain.from_iterable(packs))]
            bounds = [0, *itertools.accumulate(map(len, packs))]
        else:
            bounds = list(range(len(entries) + 1))
        self._pack_counts[epoch, number] = len(bounds) - 1
        return Window(entries, bounds)

    def _entries(self, sample_ids: NDArray[np.int64]) -> Entries:
        """Return an entry for each piece of each sample, in order."""
        dataset = self.dataset
        sources = dataset.source_numbers(sample_ids)
        samples = np.empty(len(sample_ids), TABLES["samples"])
        for source in np.unique(sources):
            local_ids = sample_ids[sources == source] - dataset.first_ids[source]
            samples[sources == source] = dataset.sources[source].index.samples[local_ids]
        counts = samples["piece_count"]
        nth = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        piece_ids = np.repeat(samples["first_piece"], counts) + nth

        entries = np.zeros(len(nth), ENTRY)
        entries["sample"] = np.repeat(sample_ids, counts)
        entries["digest"] = np.repeat(samples["digest"], counts)
        entries["source"] = np.repeat(sources, counts)
        entries["opens_sample"] = nth == 0
        for source in np.unique(sources):
            in_source = entries["source"] == source
            pieces = dataset.sources[source].index.pieces[piece_ids[in_source]]
            for column in pieces.dtype.names:
                entries[column][in_source] = pieces[column]
        return entries

    def _prefixes(self, entries: Entries) -> list[bytes]:
        tokens = [source.index.tokens.data for source in self.dataset.sources]
        columns = (entries[column].tolist() for column in ("source", "first_token", "prefix"))
        return [
            tokens[source][first : first + length].tobytes()
            for source, first, length in zip(*columns)
        ]


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which would take 40% of packing's time and find no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
