"""Between the server's thread and the model's: rows go in, and their progress comes back."""

import queue
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from erniekit.answering.responder import Responder
from erniekit.data.text.replies import Reply
from erniekit.errors import ErnieKitError, NotFinite
from erniekit.inference.rows import Row
from erniekit.serving.requests import Refusal

if TYPE_CHECKING:
    from erniekit.inference.batcher import Batcher

_IDLE_SECONDS = 0.2


class Update(NamedTuple):
    reply: Reply
    is_last: bool


Listener = Callable[[Update | Refusal], object]


class Desk:
    def __init__(self, responder: Responder, batcher: "Batcher") -> None:
        self._responder, self._batcher = responder, batcher
        #: A row with its listener, or with None as it leaves.
        self._changes: queue.SimpleQueue[tuple[Row, Listener | None]] = queue.SimpleQueue()
        self._listeners: dict[Row, Listener] = {}
        self.is_closing = False

    def enter(self, row: Row, listener: Listener) -> None:
        self._changes.put((row, listener))

    def leave(self, row: Row) -> None:
        self._changes.put((row, None))

    def work(self, goes_on: Callable[[], bool], warn: Callable[[str], None]) -> None:
        """In the thread that loaded the model. Once `is_closing` is set, it answers no more."""
        while goes_on():
            self._take_changes(_IDLE_SECONDS)
            if self.is_closing:
                self._fail_all(Refusal(503, "The server is shutting down."))
            elif self._listeners:
                try:
                    with self._responder.computing():
                        self._answer(warn)
                except ErnieKitError as error:  # Out of memory. Smaller requests may still fit.
                    warn(f"Warning: {error}")
                    self._fail_all(Refusal(503, str(error), "out_of_memory"))

    def _answer(self, warn: Callable[[str], None]) -> None:
        while self._listeners and not self.is_closing:
            for row in self._batcher.step():
                listener = self._listeners.pop(row) if row.finish_reason else self._listeners[row]
                try:
                    listener(Update(row.reply(), bool(row.finish_reason)))
                except NotFinite as error:
                    warn(f"Warning: {error}")
                    listener(Refusal(500, str(error), "not_finite"))
            self._take_changes(0)

    def _take_changes(self, seconds: float) -> None:
        while True:
            try:
                row, listener = self._changes.get(timeout=seconds)
            except queue.Empty:
                return
            seconds = 0
            if listener:
                self._listeners[row] = listener
                self._batcher.add(row)
            elif self._listeners.pop(row, None):
                self._batcher.remove(row)

    def _fail_all(self, refusal: Refusal) -> None:
        while self._listeners:
            row, listener = self._listeners.popitem()
            self._batcher.remove(row)
            listener(refusal)
