"""What a run and its caller tell each other: events, a stop request and the result."""

import dataclasses
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from erniekit.errors import Interrupted
from erniekit.utils.process import handlers_kept, stop_signals
from erniekit.utils.text import printable

# WAS-MODULE-DOC What a run tells its caller: events as it goes, and a result at the end. Needs no
# Paddle.


LOGGER = "erniekit.train"
_LEVELS = {"warning": logging.WARNING, "start": logging.DEBUG, "step": logging.DEBUG}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Event:
    #: `note`, `warning`, `start`, `step`, `log`, `evaluation` or `checkpoint`.
    kind: str
    text: str
    #: The steps that are done, and the run's length. Both are 0 in notes and warnings.
    step: int = 0
    steps: int = 0
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Call this to have the run save and stop, as Ctrl-C does.
    stop: Callable[[], None] = dataclasses.field(default=lambda: None, repr=False, compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunResult:
    #: The run's `output_dir`, which holds `model/` or `adapter/`.
    folder: Path
    steps: int
    #: The last value of each figure in metrics.jsonl, such as `loss` and `eval_loss`.
    metrics: dict[str, Any]


Callback = Callable[[Event], object]


class EventEmitter:
    """How the parts of a run speak."""

    def __init__(self, listener: Callback) -> None:
        self._listener = listener

    def tell(self, kind: str, text: str, **details: Any) -> None:
        self._listener(Event(kind=kind, text=printable(text), **details))

    def note(self, text: str) -> None:
        self.tell("note", text)

    def warn(self, text: str) -> None:
        self.tell("warning", text)


class Callbacks:
    """The log and the user's callbacks. One that fails costs no progress: the run saves first."""

    def __init__(self, callbacks: Iterable[Callback], stop: Callable[[], None]) -> None:
        self._callbacks, self._stop = list(callbacks), stop
        self.failure: Exception | None = None
        if not all(map(callable, self._callbacks)):
            raise TypeError("Each of callbacks must be a function that takes an Event.")

    def __call__(self, event: Event) -> None:
        logging.getLogger(LOGGER).log(_LEVELS.get(event.kind, logging.INFO), "%s", event.text)
        for callback in self._callbacks[:]:
            try:
                callback(dataclasses.replace(event, stop=self._stop))
            except Exception as error:
                self._callbacks.remove(callback)
                self.failure = self.failure or error
                self._stop()


class StopRequest:
    """The wish to stop a run at its next step, from a signal or a callback."""

    def __init__(self) -> None:
        self.is_requested = False
        self._received: list[int] = []

    def request(self) -> None:
        self.is_requested = True

    def error(self, message: str) -> Interrupted:
        return Interrupted(message, self._received[0] if self._received else signal.SIGTERM)

    @contextmanager
    def on_signals(self, *, announces: bool) -> Iterator[None]:
        """Take Ctrl-C, SIGTERM and SIGHUP as requests. Only the main thread can hear them."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def receive(number: int, _: object) -> None:
            if number == signal.SIGINT and number in self._received:
                raise KeyboardInterrupt
            self._received.append(number)
            self.request()
            if announces and len(self._received) == 1:
                with suppress(OSError):  # The terminal may be gone.
                    os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop at once.\n")

        with handlers_kept(numbers := stop_signals()):
            earlier = {number: signal.signal(number, receive) for number in numbers}
            try:
                yield
            finally:
                for number, handler in earlier.items():
                    signal.signal(number, handler or signal.SIG_DFL)

    def pass_signals_on(self) -> None:
        """Once the run is safe, a program's own handler hears of what we took in its place."""
        for number in dict.fromkeys(self._received):
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, None)
