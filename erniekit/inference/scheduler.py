"""Generation for many prompts at once. Rows join the batch as others leave it."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, islice

import numpy as np
import paddle
from paddle import Tensor

from erniekit.data.batching.forest import FlatBatch
from erniekit.data.images.placeholders import place_images
from erniekit.inference.attention import cached_attention
from erniekit.inference.kv_cache import KVCache, SequenceSlice, Slots
from erniekit.inference.request import GenerationRequest
from erniekit.models.inputs import HostInput
from erniekit.models.model import Model

#: Prompts are read this many tokens at a time, beside the rows that are answering.
PASS_TOKENS = 512
#: An answer gets this many slots at a time, so that its keys lie together.
_SPARE_SLOTS = 64
#: With `preempts`, a row joins if there is room for this much of its answer.
_RESERVED_TOKENS = 512


class Scheduler:
    """Its cache holds for one state of the weights. One thread at a time may use it."""

    def __init__(
        self, model: Model, most_rows: int, most_tokens: int, *, preempts: bool = False
    ) -> None:
        """The cache exceeds `most_tokens` only for a row that needs more than that alone.

        `preempts` is for rows of different clients, of which none may hold up the others. A row
        then reserves little, and the newest goes back to wait when the cache is full. The longest
        row counts as half of the cache at most, and short prompts are read first.
        """
        self._preempts = preempts
        self._model, self._cache = model, KVCache(model.shape)
        self._most_rows, self._most_tokens = most_rows, most_tokens
        self._waiting: deque[GenerationRequest] = deque()
        self._running: list[GenerationRequest] = []
        #: Rows that have left, oldest first. Others share their slots, until those are needed.
        self._remembered: deque[GenerationRequest] = deque()
        #: Of the images that the last pass has read in part.
        self._features: dict[bytes, Tensor] = {}
        self._decoding = lru_cache(1)(model.decoding)
        #: How many positions the model has computed.
        self.computed = 0
        model.eval()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, row: GenerationRequest) -> None:
        self._waiting.append(row)

    def remove(self, row: GenerationRequest) -> None:
        """Give up its place, if it has one."""
        if row in self._running:
            self._running.remove(row)
            self._cache.release(row.spare)
            row.spare = row.spare[:0]
            self._remembered.append(row)
            if len(self._remembered) > self._most_rows:
                self._cache.release(self._remembered.popleft().slots)
        elif not row.finish_reason and row in self._waiting:
            self._waiting.remove(row)

    def answer(
        self, rows: Iterable[GenerationRequest], busiest: Callable[[int], int] = int
    ) -> Iterator[GenerationRequest]:
        """Yield each row as it finishes.

        Ranks that divide the weights cannot compute without each other. Where they answer rows of
        their own, `busiest` gives the largest of their counts, and all make the same passes.
        """
        rows = iter(rows)
        while True:
            while len(self._waiting) < self._most_rows and (row := next(rows, None)):
                self.add(row)
            if not busiest(len(self)):
                return
            if self:
                yield from (row for row in self.step() if row.finish_reason)
            else:
                with paddle.no_grad():
                    idle = self._model.prepare(FlatBatch.of_sequence(np.zeros(2, np.int64)))
                    self._model.logits(self._model.upload(idle))

    def step(self) -> list[GenerationRequest]:
        """One pass of the model. Returns the rows that got a token."""
        try:
            return self._step()
        except BaseException:
            # The cache may be half written, or larger than memory. Rows that stay begin again.
            unfinished = [row for row in self._running if not row.finish_reason]
            self._waiting.extendleft(reversed(unfinished))
            for row in self._waiting:
                row.slots = row.spare = row.slots[:0]
            self._cache, self._running = KVCache(self._model.shape), []
            self._remembered.clear()
            raise

    def _step(self) -> list[GenerationRequest]:
        while self._preempts and self._is_overfull():
            self._waiting.appendleft(row := self._running.pop())
            self._cache.release(np.append(row.slots, row.spare))
            row.slots = row.spare = row.slots[:0]
        while self._waiting and len(self._running) < self._most_rows and self._admit():
            self._running.append(self._waiting.popleft())
        if not self._running:
            return []
        parts, room = {}, PASS_TOKENS
        for row in sorted(self._running, key=lambda row: len(row.ids) if self._preempts else 0):
            if len(row.ids) > len(row.slots):
                self._place_last(row)
            # A row that it shares with has filled what it could. The last is needed for its logits.
            start = int(np.append(self._cache.is_filled[row.slots[:-1]], False).argmin())
            end = min(len(row.ids), start + max(room, start == len(row.ids) - 1))
            if end > start:
                self._cache.is_filled[row.slots[start:end]] = True
                parts[row], room = slice(start, end), room - (end - start)
        ready = [row for row, part in parts.items() if part.stop == len(row.ids)]
        for row, own in zip(ready, self._logits(parts, ready)):
            row.draw(own)
            if row.finish_reason == "error":  # NaN spreads through a mask, to earlier keys too.
                self._cache.is_filled[row.slots] = False
            if row.finish_reason:
                self.remove(row)
        return ready

    def _admit(self) -> bool:
        """Whether there is room for the next row and what it reserves. If so, it gets it."""
        row, cache = self._waiting[0], self._cache
        known = (*self._running, *self._remembered)
        shared = max((other.slots_of(row.ids[:-1]) for other in known), key=len, default=row.slots)
        held = np.unique(np.concatenate([shared, *(other.slots for other in self._running)]))
        needed = len(held) - len(shared) + sum(map(self._reserved, (*self._running, row)))
        if self._running and needed > self._room_for([*self._running, row]):
            return False
        if cache.capacity < min(needed, self._most_tokens):
            # Room for those behind it too, so that a batch allocates once.
            behind = islice(self._waiting, 1, self._most_rows - len(self._running))
            needed += sum(map(self._reserved, behind))
            cache.grow(min(max(needed, 2 * cache.capacity), self._most_tokens))
        cache.hold(shared)
        row.slots = np.append(shared, self._take(len(row.ids) - len(shared)))
        return True

    def _reserved(self, row: GenerationRequest) -> int:
        if not self._preempts:
            return row.to_come
        return min(row.to_come, len(row.ids) - len(row.slots) + _RESERVED_TOKENS)

    def _room_for(self, rows: list[GenerationRequest]) -> int:
        longest = max(len(row.ids) for row in rows) if self._preempts else 0
        return self._most_tokens + max(0, longest - self._most_tokens // 2)

    def _is_overfull(self) -> bool:
        slots = [row.slots for row in self._running]
        if len(slots) < 2 or sum(map(len, slots)) <= self._most_tokens:
            return False
        return len(np.unique(np.concatenate(slots))) > self._room_for(self._running)

    def _place_last(self, row: GenerationRequest) -> None:
        spare = row.spare if len(row.spare) else self._take(min(row.to_come, _SPARE_SLOTS))
        row.slots, row.spare = np.append(row.slots, spare[0]), spare[1:]

    def _take(self, count: int) -> Slots:
        cache = self._cache
        while cache.free < count and self._remembered:
            cache.release(self._remembered.popleft().slots)
        if cache.free < count:
            cache.grow(cache.capacity * 5 // 4 + count)
        return cache.take(count)

    def _logits(
        self, parts: dict[GenerationRequest, slice], ready: Collection[GenerationRequest]
    ) -> Iterable[np.ndarray]:
        own_ids, own_positions = zip(*(row.given(part) for row, part in parts.items()))
        ids, axes = np.concatenate(own_ids), max(map(len, own_positions))
        positions = np.hstack([own.repeat(axes // len(own), 0) for own in own_positions])
        firsts = accumulate(map(len, own_ids), initial=0)
        images = [
            one
            for (row, part), first in zip(parts.items(), firsts)
            for one in place_images(row.images, part, first)
        ]
        stretches = [
            SequenceSlice(row.slots[: p.stop], p.stop - p.start) for row, p in parts.items()
        ]
        lasts = np.cumsum([stretch.new for stretch in stretches]) - 1
        scored = lasts[[row in ready for row in parts]] if ready else lasts[:1]
        flat = FlatBatch.of_sequence(ids)._replace(
            positions=positions if axes > 1 else positions[0], scored=scored, images=images
        )
        attention = cached_attention(self._model.ops, self._cache, stretches)
        prepared = HostInput(flat, attention, None, self._model.images_of(flat, self._features))
        with paddle.no_grad(), self._model.ops.generating():
            is_decoding = len(ids) == len(ready) and not images
            compute = self._decoding(len(ids)) if is_decoding else self._model.logits
            logits = compute(self._model.upload(prepared)).astype("float32").numpy()
        unread = {one.view.key for row in parts if row not in ready for one in row.images}
        self._features = {key: own for key, own in self._features.items() if key in unread}
        self.computed += len(ids)
        return logits
