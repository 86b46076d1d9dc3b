"""Continuous batching: requests join the batch as others leave it.

Each pass decodes one token for every running request, beside a chunk of the prefill of new ones.
With prefix caching, a new request reuses the KV cache of the longest prefix that it shares with a
running or recently finished one.
"""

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
from erniekit.inference.kv_cache import KVCache, SequenceSlice
from erniekit.inference.request import GenerationRequest
from erniekit.models.inputs import HostInput
from erniekit.models.model import Model
from erniekit.ops.attention import Slots

#: Chunked prefill: prompts are read this many tokens a pass, beside the requests that decode.
PREFILL_CHUNK_TOKENS = 512
#: An answer gets this many slots at a time, so that its keys lie together.
_SPARE_SLOTS = 64
#: With `preempts`, a request is admitted if there is room for this much of its answer.
_RESERVED_TOKENS = 512


class Scheduler:
    """Runs generation requests on a model, one forward pass at a time.

    Its KV cache is valid for one state of the weights. One thread at a time may use it.
    """

    def __init__(
        self, model: Model, max_requests: int, max_tokens: int, *, preempts: bool = False
    ) -> None:
        """The KV cache exceeds `max_tokens` only for a request that needs more than that alone.

        `preempts` is for requests of different clients, of which none may hold up the others. A
        request then reserves little, and the newest goes back to wait when the cache is full. The
        longest counts as half of the cache at most, and short prompts are prefilled first.
        """
        self._preempts = preempts
        self._model = model
        self._cache = KVCache(model.config)
        self._max_requests, self._max_tokens = max_requests, max_tokens
        self._waiting: deque[GenerationRequest] = deque()
        self._running: list[GenerationRequest] = []
        #: The prefix cache: requests that have left, oldest first, until their slots are needed.
        self._prefix_cache: deque[GenerationRequest] = deque()
        #: The features of images whose prefill the last pass has left unfinished.
        self._features: dict[bytes, Tensor] = {}
        self._decoding = lru_cache(1)(model.decoding)
        #: How many positions the model has computed.
        self.computed = 0
        model.eval()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, request: GenerationRequest) -> None:
        self._waiting.append(request)

    def remove(self, request: GenerationRequest) -> None:
        """Take a request out of the batch or the queue. Its slots stay in the prefix cache."""
        if request in self._running:
            self._running.remove(request)
            self._cache.release(request.spare_slots)
            request.spare_slots = request.spare_slots[:0]
            self._prefix_cache.append(request)
            if len(self._prefix_cache) > self._max_requests:
                self._cache.release(self._prefix_cache.popleft().slots)
        elif not request.finish_reason and request in self._waiting:
            self._waiting.remove(request)

    def answer(
        self,
        requests: Iterable[GenerationRequest],
        all_max: Callable[[int], int] | None = None,
    ) -> Iterator[GenerationRequest]:
        """Run the requests, and yield each as it finishes.

        Ranks that shard the weights cannot compute without each other. Where each has its own
        requests, `all_max` returns their largest count, and all make the same passes.
        """
        requests = iter(requests)
        while True:
            for request in islice(requests, max(0, self._max_requests - len(self._waiting))):
                self.add(request)
            if not (all_max(len(self)) if all_max else len(self)):
                return
            if self:
                yield from (request for request in self.step() if request.finish_reason)
            else:
                with paddle.no_grad():
                    idle = self._model.prepare(FlatBatch.from_sequence(np.zeros(2, np.int64)))
                    self._model.logits(self._model.upload(idle))

    def step(self) -> list[GenerationRequest]:
        """Run one forward pass, and return the requests that got a token."""
        try:
            return self._step()
        except BaseException:
            # The cache may be half written, or larger than memory. The requests start again.
            unfinished = [request for request in self._running if not request.finish_reason]
            self._waiting.extendleft(reversed(unfinished))
            for request in self._waiting:
                request.slots = request.spare_slots = request.slots[:0]
            self._cache = KVCache(self._model.config)
            self._running = []
            self._prefix_cache.clear()
            raise

    def _step(self) -> list[GenerationRequest]:
        while self._preempts and self._is_overfull():
            request = self._running.pop()
            self._waiting.appendleft(request)
            self._cache.release(np.append(request.slots, request.spare_slots))
            request.slots = request.spare_slots = request.slots[:0]
        while self._waiting and len(self._running) < self._max_requests and self._admit():
            self._running.append(self._waiting.popleft())
        if not self._running:
            return []
        parts = self._schedule()
        ready = [request for request, part in parts.items() if part.stop == len(request.ids)]
        for request, logits in zip(ready, self._logits(parts, ready)):
            request.sample_next(logits)
            if request.finish_reason == "error":  # NaN spreads through a mask, to earlier keys too.
                self._cache.is_filled[request.slots] = False
            if request.finish_reason:
                self.remove(request)
        return ready

    def _schedule(self) -> dict[GenerationRequest, slice]:
        """Choose the positions that this pass computes of each running request."""
        parts = {}
        budget = PREFILL_CHUNK_TOKENS
        requests = self._running
        if self._preempts:
            requests = sorted(requests, key=lambda request: len(request.ids))
        for request in requests:
            if len(request.ids) > len(request.slots):
                self._allocate_next_slot(request)
            # Skip the cached prefix, but for the last position, which is needed for its logits.
            start = int(np.append(self._cache.is_filled[request.slots[:-1]], False).argmin())
            is_decoding = start == len(request.ids) - 1  # That never waits for the budget.
            end = len(request.ids) if is_decoding else min(len(request.ids), start + budget)
            if end > start:
                self._cache.is_filled[request.slots[start:end]] = True
                parts[request] = slice(start, end)
                budget -= end - start
        return parts

    def _admit(self) -> bool:
        """Give the next waiting request its slots, or return False if there is no room for it."""
        request, cache = self._waiting[0], self._cache
        known = (*self._running, *self._prefix_cache)
        prefixes = (other.shared_prefix_slots(request.ids[:-1]) for other in known)
        shared = max(prefixes, key=len, default=request.slots)
        held = np.unique(np.concatenate([shared, *(other.slots for other in self._running)]))
        needed = len(held) - len(shared) + sum(map(self._reserved, (*self._running, request)))
        if self._running and needed > self._token_limit([*self._running, request]):
            return False
        if cache.capacity < min(needed, self._max_tokens):
            # Room for those behind it too, so that a batch allocates once.
            behind = islice(self._waiting, 1, self._max_requests - len(self._running))
            needed += sum(map(self._reserved, behind))
            cache.grow(min(max(needed, 2 * cache.capacity), self._max_tokens))
        cache.hold(shared)
        request.slots = np.append(shared, self._take(len(request.ids) - len(shared)))
        return True

    def _reserved(self, request: GenerationRequest) -> int:
        """Return how many more slots are set aside for a request."""
        if not self._preempts:
            return request.max_new_slots
        return min(request.max_new_slots, len(request.ids) - len(request.slots) + _RESERVED_TOKENS)

    def _token_limit(self, requests: list[GenerationRequest]) -> int:
        longest = max(len(request.ids) for request in requests) if self._preempts else 0
        return self._max_tokens + max(0, longest - self._max_tokens // 2)

    def _is_overfull(self) -> bool:
        slots = [request.slots for request in self._running]
        if len(slots) < 2 or sum(map(len, slots)) <= self._max_tokens:
            return False
        return len(np.unique(np.concatenate(slots))) > self._token_limit(self._running)

    def _allocate_next_slot(self, request: GenerationRequest) -> None:
        if not len(request.spare_slots):
            request.spare_slots = self._take(min(request.max_new_slots, _SPARE_SLOTS))
        request.slots = np.append(request.slots, request.spare_slots[0])
        request.spare_slots = request.spare_slots[1:]

    def _take(self, count: int) -> Slots:
        """Allocate slots. Evict from the prefix cache first, and then grow the KV cache."""
        cache = self._cache
        while cache.free < count and self._prefix_cache:
            cache.release(self._prefix_cache.popleft().slots)
        if cache.free < count:
            cache.grow(cache.capacity * 5 // 4 + count)
        return cache.take(count)

    def _logits(
        self, parts: dict[GenerationRequest, slice], ready: Collection[GenerationRequest]
    ) -> Iterable[np.ndarray]:
        """Run the model on `parts`, and return the last position's logits of each in `ready`."""
        inputs = [request.model_inputs(part) for request, part in parts.items()]
        part_ids, part_positions = zip(*inputs)
        ids = np.concatenate(part_ids)
        axes = max(map(len, part_positions))
        positions = np.hstack([part.repeat(axes // len(part), 0) for part in part_positions])
        firsts = accumulate(map(len, part_ids), initial=0)
        images = [
            image
            for (request, part), first in zip(parts.items(), firsts)
            for image in place_images(request.images, part, first)
        ]
        sequences = [
            SequenceSlice(request.slots[: p.stop], p.stop - p.start) for request, p in parts.items()
        ]
        lasts = np.cumsum([sequence.new for sequence in sequences]) - 1
        scored = lasts[[request in ready for request in parts]] if ready else lasts[:1]
        flat = FlatBatch.from_sequence(ids)._replace(
            positions=positions if axes > 1 else positions[0], scored=scored, images=images
        )
        attention = cached_attention(self._model.ops, self._cache, sequences)
        image_inputs = self._model.prepare_images(flat, self._features)
        prepared = HostInput(flat, attention, None, image_inputs)
        with paddle.no_grad(), self._model.ops.inference_mode():
            is_decoding = len(ids) == len(ready) and not images
            compute = self._decoding(len(ids)) if is_decoding else self._model.logits
            logits = compute(self._model.upload(prepared)).astype("float32").numpy()
        prefilling = [request for request in parts if request not in ready]
        unread = {image.resized.key for request in prefilling for image in request.images}
        self._features = {key: value for key, value in self._features.items() if key in unread}
        self.computed += len(ids)
        return logits
