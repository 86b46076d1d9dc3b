"""Continuous batching: requests join the batch as others leave it.

Each pass decodes one token for every running request, beside a chunk of the prefill of new ones.
With prefix caching, a new request reuses the KV cache of the longest prefix that it shares with a
running or recently finished one. With recurrent layers, that prefix ends where a state was kept.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, islice
from typing import cast

import numpy as np
import paddle
from paddle import Tensor

from erniekit.data.batching.forest import FlatBatch
from erniekit.data.images.placeholders import place_images
from erniekit.inference.kv_cache import KVCache
from erniekit.inference.request import Request, RequestType
from erniekit.inference.sampler import sample
from erniekit.models.inputs import HostInput
from erniekit.models.model import Model
from erniekit.ops.attention import SequenceSlice, Slots
from erniekit.ops.logits import Logits

#: Chunked prefill: prompts are read this many tokens a pass, beside the requests that decode.
PREFILL_CHUNK_TOKENS = 512
#: A pass scores this many given tokens at most, since each has a row of logits.
_SCORED_TOKENS = 128
#: An answer gets this many slots at a time, so that its keys lie together.
_SPARE_SLOTS = 64
#: With `preempts`, a request is admitted if there is room for this much of its answer.
_RESERVED_TOKENS = 512


class Scheduler:
    """Runs requests on a model, one forward pass at a time.

    Its KV cache is valid for one state of the weights. One thread at a time may use it.
    """

    def __init__(
        self, model: Model, max_requests: int, max_tokens: int, *, preempts: bool = False
    ) -> None:
        """The KV cache exceeds `max_tokens` only for a request that needs more than that alone.

        `preempts` is for requests of different clients, of which none may hold up the others. A
        request then reserves little, and the newest goes back to wait when the cache is full. The
        longest counts as half of the cache at most, and short prompts are prefilled first. A group
        with several requests, such as `n` answers, gives up places to a group that has none.
        """
        self._preempts = preempts
        self._model = model
        self._cache = KVCache(model, max_requests)
        self._max_requests, self._max_tokens = max_requests, max_tokens
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        #: The prefix cache: requests that have left, oldest first, until their slots are needed.
        self._prefix_cache: deque[Request] = deque()
        #: The features of images whose prefill the last pass has left unfinished.
        self._features: dict[bytes, Tensor] = {}
        self._decoding = lru_cache(1)(model.decoding)
        #: How many positions the model has computed.
        self.computed = 0
        model.eval()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        """Take a request and its follow-ups out of the batch or the queue."""
        for leaving in (request, *request.follow_ups):
            if leaving in self._running:
                self._retire(leaving)
            elif not leaving.finish_reason and leaving in self._waiting:
                self._waiting.remove(leaving)

    def answer(
        self, requests: Iterable[RequestType], all_max: Callable[[int], int] | None = None
    ) -> Iterator[RequestType]:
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
                yield from (cast(RequestType, r) for r in self.step() if r.finish_reason)
            else:
                with paddle.no_grad():
                    idle = self._model.prepare(FlatBatch.from_sequence(np.zeros(2, np.int64)))
                    self._model.logits(self._model.upload(idle))

    def step(self) -> list[Request]:
        """Run one forward pass, and return the requests that got a token or have finished."""
        try:
            return self._step()
        except BaseException:
            # The cache may be half written, or larger than memory. The requests start again.
            unfinished = [request for request in self._running if not request.finish_reason]
            self._waiting.extendleft(reversed(unfinished))
            for request in self._waiting:
                request.slots = request.spare_slots = request.slots[:0]
            self._cache = KVCache(self._model, self._max_requests)
            self._running = []
            self._prefix_cache.clear()
            raise

    def _step(self) -> list[Request]:
        while self._preempts and self._is_overfull():
            self._preempt(self._largest_group()[-1])
        self._admit_waiting()
        if not self._running:
            return []
        parts = self._schedule()
        # For each request, how many of its part's last positions have logits.
        counts = {r: len(part.slots) - r.next_position for r, part in parts.items()}
        counts = {request: count for request, count in counts.items() if count > 0}
        logits = self._logits(parts, counts)
        rows = [row for request, count in counts.items() for row in request.sampling_rows(count)]
        tokens = iter(sample(logits, rows))
        for request, count in counts.items():
            for token in islice(tokens, count):
                request.append(token)
            if request.finish_reason == "error":  # NaN spreads through a mask, to earlier keys too.
                self._cache.invalidate(request.slots)
            if request.finish_reason or request.follow_ups:
                self._retire(request)
                # They come first, while the prefix that they share with it is still cached.
                self._waiting.extendleft(reversed(request.follow_ups))
        changed = (r.parent or r for r in counts if not r.parent or r.parent.finish_reason)
        return list(dict.fromkeys(changed))

    def _schedule(self) -> dict[Request, SequenceSlice]:
        """Choose the positions that this pass computes of each running request."""
        parts, states = {}, self._cache.states
        budget, scoring_budget = PREFILL_CHUNK_TOKENS, _SCORED_TOKENS
        requests = self._running
        if self._preempts:
            requests = _smallest_group_first(requests)
        for request in requests:
            length, first_scored = len(request.ids), request.next_position
            if length > len(request.slots):
                self._allocate_next_slot(request)
            # Skip the cached prefix, but no position whose logits are needed.
            filled = self._cache.filled_prefix(request.slots[:first_scored])
            start, end = len(filled), length
            if states:
                state = states.start(request, filled)
                if not state:
                    continue
                start = state.length
            if start < length - 1:  # Decoding never waits for a budget.
                end = min(length, start + budget, first_scored + max(1, scoring_budget))
            if end > start:
                self._cache.is_filled[request.slots[start:end]] = True
                if states and state:
                    parts[request] = states.advance(request, state, request.slots[:end])
                else:
                    parts[request] = SequenceSlice(request.slots[:end], end - start)
                budget -= end - start
                scoring_budget -= max(0, end - first_scored - 1)
        if states:
            states.end_pass()
        return parts

    def _retire(self, request: Request) -> None:
        """Take a request out of the batch. Its slots stay in the prefix cache."""
        self._running.remove(request)
        self._cache.release_state(request, request.slots)
        self._cache.release(request.spare_slots)
        request.spare_slots = request.spare_slots[:0]
        # A group keeps one entry, or its many requests would evict those of all others.
        stale = [other for other in self._prefix_cache if other.group is request.group]
        if not stale and len(self._prefix_cache) == self._max_requests:
            stale = [self._prefix_cache[0]]
        for other in stale:
            self._prefix_cache.remove(other)
            self._cache.release(other.slots)
        self._prefix_cache.append(request)

    def _preempt(self, request: Request) -> None:
        """Send a running request back to wait. Its tokens are computed again later."""
        self._running.remove(request)
        self._waiting.appendleft(request)
        self._cache.release_state(request, request.slots)
        self._cache.release(np.append(request.slots, request.spare_slots))
        request.slots = request.spare_slots = request.slots[:0]

    def _largest_group(self) -> list[Request]:
        """Return the running requests of the group that has most. Among equals, the newest."""
        [(group, _)] = Counter(r.group for r in reversed(self._running)).most_common(1)
        return [request for request in self._running if request.group is group]

    def _admit_waiting(self) -> None:
        """Move waiting requests into the batch, as long as there is room."""
        while self._waiting:
            request, is_shut_out = self._waiting[0], False
            if self._preempts:
                places = Counter(other.group for other in self._running)
                request = min(self._waiting, key=lambda other: places.get(other.group, 0))
                is_shut_out = request.group not in places and len(places) < len(self._running)
            if len(self._running) < self._max_requests and self._allocate_prompt(request):
                self._waiting.remove(request)
                self._running.append(request)
            elif is_shut_out:
                self._preempt(self._largest_group()[-1])
            else:
                return

    def _allocate_prompt(self, request: Request) -> bool:
        """Give a waiting request its slots, or return False if there is no room for it."""
        cache, known = self._cache, (*self._running, *self._prefix_cache)
        cacheable = request.ids[: request.next_position]
        prefixes = (other.shared_prefix_slots(cacheable) for other in known)
        shared = max(prefixes, key=len, default=request.slots)
        if cache.states:
            shared = cache.states.usable(shared)
        held = self._count_distinct([shared, *(other.slots for other in self._running)])
        needed = held - len(shared) + sum(map(self._reserved, (*self._running, request)))
        if self._running and needed > self._token_limit([*self._running, request]):
            return False
        if cache.capacity < min(needed, self._max_tokens):
            # Room for those behind it too, so that a batch allocates once.
            behind = islice(self._waiting, 1, self._max_requests - len(self._running))
            needed += sum(map(self._reserved, behind))
            cache.grow(min(max(needed, 2 * cache.capacity), self._max_tokens))
        cache.hold(shared)
        request.slots = np.append(shared, self._take(len(request.ids) - len(shared)))
        if cache.states:
            # Where it parts from another request, and where its `n` answers and choices would.
            for length in {len(shared), request.next_position}:
                cache.states.want(request.slots[:length])
        return True

    def _count_distinct(self, slots: list[Slots]) -> int:
        is_held = np.zeros(self._cache.capacity, bool)
        is_held[np.concatenate(slots)] = True
        return np.count_nonzero(is_held)

    def _reserved(self, request: Request) -> int:
        """Return how many more slots are set aside for a request."""
        if not self._preempts:
            return request.max_new_slots
        return min(request.max_new_slots, len(request.ids) - len(request.slots) + _RESERVED_TOKENS)

    def _token_limit(self, requests: list[Request]) -> int:
        longest = max(len(request.ids) for request in requests) if self._preempts else 0
        return self._max_tokens + max(0, longest - self._max_tokens // 2)

    def _is_overfull(self) -> bool:
        slots = [request.slots for request in self._running]
        if len(slots) < 2 or sum(map(len, slots)) <= self._max_tokens:
            return False
        return self._count_distinct(slots) > self._token_limit(self._running)

    def _allocate_next_slot(self, request: Request) -> None:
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
        self, sequences: dict[Request, SequenceSlice], counts: dict[Request, int]
    ) -> Logits:
        """Run the model on the new positions. Return the logits of each one's last `counts`."""
        parts = {r: slice(len(s.slots) - s.new, len(s.slots)) for r, s in sequences.items()}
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
        ends = accumulate(map(len, part_ids))
        wanted = [range(end - counts.get(request, 0), end) for request, end in zip(parts, ends)]
        scored = np.array([position for span in wanted for position in span] or [0])
        flat = FlatBatch.from_sequence(ids)._replace(
            positions=positions if axes > 1 else positions[0], scored=scored, images=images
        )
        attention = self._cache.prepare(list(sequences.values()))
        image_inputs = self._model.prepare_images(flat, self._features)
        prepared = HostInput(flat, attention, None, image_inputs)
        with paddle.no_grad(), self._model.ops.inference_mode():
            is_decoding = len(ids) == len(parts) == len(counts) and not images
            compute = self._decoding(len(ids)) if is_decoding else self._model.logits
            logits = compute(self._model.upload(prepared))
        prefilling = [request for request in parts if request not in counts]
        unread = {image.resized.key for request in prefilling for image in request.images}
        self._features = {key: value for key, value in self._features.items() if key in unread}
        self.computed += len(ids)
        return self._model.ops.logits_class(logits)


def _smallest_group_first(requests: list[Request]) -> list[Request]:
    """Order the requests for prefill: the group with the fewest tokens goes first."""
    tokens = Counter[object]()
    for request in requests:
        tokens[request.group] += len(request.ids)
    return sorted(requests, key=lambda request: (tokens[request.group], len(request.ids)))
