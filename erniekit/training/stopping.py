"""The wish to stop a run at its next step, from a signal or a callback."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from erniekit.errors import Interrupted
from erniekit.signals import handlers_kept, stop_signals


class Stop:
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
