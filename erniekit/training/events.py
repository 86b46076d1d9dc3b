"""What a run tells its caller: events as it goes, and a result at the end. Needs no Paddle."""

import dataclasses
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from erniekit.messages import printable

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


class Voice:
    """How the parts of a run speak."""

    def __init__(self, listener: Callback) -> None:
        self._listener = listener

    def tell(self, kind: str, text: str, **details: Any) -> None:
        self._listener(Event(kind=kind, text=printable(text), **details))

    def note(self, text: str) -> None:
        self.tell("note", text)

    def warn(self, text: str) -> None:
        self.tell("warning", text)


class Listeners:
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
