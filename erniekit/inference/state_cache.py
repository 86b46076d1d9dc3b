"""The states of recurrent layers in generation, and which of them the prefix cache keeps.

A recurrent layer has one state for a whole prefix, and cannot go back from it. So a request can
skip a cached prefix only up to a token after which the state was kept. A kept state goes by that
token's slot in the KV cache, which stands for the prefix for as long as a request holds it.

    system prompt . . . . K question one . . . answer F      K  kept, since prompts part there
                           ` question two . . . W            F  kept as a finished request left it
                                                             W  a running request's own
"""

from collections import Counter
from collections.abc import Container, Hashable
from typing import NamedTuple

from erniekit.ops.attention import ZERO_STATE, SequenceSlice, Slots

#: A state is not kept for a prefix that is fewer tokens longer than another one with a state.
MIN_SAVED_TOKENS = 16
#: One state can be kept for each request of a full batch, and this many more.
_SPARE_STATES = 2


def requests_within(states: int) -> int:
    """Return the largest batch for which no more than this many states exist, or 1."""
    return max(1, (states - _SPARE_STATES) // 2)


class State(NamedTuple):
    """A row of the tables, and the length of the prefix whose state it holds."""

    row: int
    length: int


class StateCache:
    """A bounded number of states: each running request's own, and the kept ones.

    A pass calls `start` and `advance` for each of its requests in order, and then `end_pass`. The
    states themselves are in the mixers' caches, and this gives out their rows.
    """

    def __init__(self, max_requests: int) -> None:
        self._max_kept = max_requests + _SPARE_STATES
        #: How many rows have been given out so far, with that of zeros.
        self._rows = 1
        self._free: list[int] = []
        self._own: dict[Hashable, State] = {}
        #: A slot -> the row with the state after its token. The least recently used is first.
        self._kept: dict[int, int] = {}
        #: The slots whose state is to be kept, by whichever request computes them.
        #: Each has the number of requests that have asked for that.
        self._wanted: Counter[int] = Counter()
        # The rows that are in use in the pass that is being scheduled.
        self._read: set[int] = set()
        self._written: set[int] = set()

    def usable(self, shared: Slots) -> Slots:
        """Cut a cached prefix to where a state is kept or wanted, or is worth keeping."""
        length = max(_lengths_ending_in(shared, {*self._wanted, *self._kept}), default=0)
        return shared if len(shared) - length >= MIN_SAVED_TOKENS else shared[:length]

    def want(self, prefix: Slots) -> None:
        """Have the state after a prefix kept when it is next computed."""
        self._wanted.update(prefix[-1:].tolist())

    def start(self, request: Hashable, filled: Slots) -> State | None:
        """Return the latest state within `filled`, the slots that a request need not compute.

        None means that this pass computes it for another request, so that this one should wait.
        """
        best = self._own.get(request)
        if not best or best.length > len(filled):
            best = State(ZERO_STATE, 0)
        if later := _lengths_ending_in(filled[best.length :], self._kept):
            length = best.length + later[-1]
            slot = int(filled[length - 1])
            self._kept[slot] = self._kept.pop(slot)
            best = State(self._kept[slot], length)
        return None if best.row in self._written else best

    def advance(self, request: Hashable, start: State, slots: Slots) -> SequenceSlice:
        """Return what this pass does for a request, to take it from `start` through `slots`."""
        new = slots[start.length :]
        row = self._own[request].row if request in self._own else self._take_row()
        self._own[request], writes = State(row, len(slots)), {row: len(new) - 1}
        self._read.add(start.row)
        self._written.add(row)
        for length in _lengths_ending_in(new, self._wanted):
            slot = int(new[length - 1])
            if slot not in self._kept and (len(self._kept) < self._max_kept or self._evict()):
                self._kept[slot] = row = self._take_row()
                self._written.add(row)
                writes[row] = length - 1
        return SequenceSlice(slots, len(new), start.row, writes)

    def end_pass(self) -> None:
        self._read, self._written = set(), set()

    def release(self, request: Hashable, filled: Slots) -> None:
        """Take a leaving request's own state, and keep it if it lies within `filled`."""
        own = self._own.pop(request, None)
        if not own:
            return
        if own.length > len(filled) or int(filled[own.length - 1]) in self._kept:
            self._free.append(own.row)
            return
        self._kept[int(filled[own.length - 1])] = own.row
        if len(self._kept) > self._max_kept:
            self._evict()

    def forget(self, slots: Slots) -> None:
        """Drop the states of slots that no longer stand for their prefix."""
        for slot in slots.tolist():
            del self._wanted[slot]
            if slot in self._kept:
                self._free.append(self._kept.pop(slot))

    def _take_row(self) -> int:
        if self._free:
            return self._free.pop()
        self._rows += 1
        return self._rows - 1

    def _evict(self) -> bool:
        """Drop a kept state that this pass does not use, or return False if there is none.

        The first to go is one that nobody has asked for, then one that a single request has,
        and last one that several share. Among equals, it is the least recently used.
        """
        in_use = self._read | self._written
        idle = [slot for slot, row in self._kept.items() if row not in in_use]
        if idle:
            slot = min(idle, key=lambda slot: min(self._wanted[slot], 2))
            self._free.append(self._kept.pop(slot))
        return bool(idle)


def _lengths_ending_in(slots: Slots, marked: Container[int]) -> list[int]:
    """Return the lengths of the prefixes of `slots` whose last one is marked."""
    return [length for length, slot in enumerate(slots.tolist(), 1) if slot in marked]
