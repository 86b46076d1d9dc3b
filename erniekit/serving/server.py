"""The listening socket, and the two threads: uvicorn's, and this one for the model."""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from erniekit.errors import ConfigError, ErnieKitError
from erniekit.serving.app import STALLED_SECONDS
from erniekit.serving.desk import Desk
from erniekit.signals import handlers_kept, stop_signals

_FAREWELL_SECONDS = 3


class _Connection(H11Protocol):
    """uvicorn waits without end for a request's headers, and for the rest of a refused one."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._drop_if_idle_since(object())

    def _drop_if_idle_since(self, finished: object) -> None:
        """Close the connection if no request has begun since the previous check.

        `finished` is uvicorn's `cycle` of that check if the connection was idle then, and else an
        object that equals nothing.
        """
        if self not in self.connections:
            return
        if self.cycle is finished:
            self.transport.abort()
            return
        is_idle = self.cycle is None or self.cycle.response_complete
        now = self.cycle if is_idle else object()
        self.loop.call_later(STALLED_SECONDS, self._drop_if_idle_since, now)


def bound(host: str, port: int) -> socket.socket:
    """It takes no connection yet, so a client can tell when the model is ready."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"Cannot listen at {host}:{port}: {cause}. Choose another --host or --port."
        ) from None
    return listener


def serve(app: FastAPI, desk: Desk, listener: socket.socket, warn: Callable[[str], None]) -> None:
    """Until Ctrl-C or SIGTERM. Requests that are under way then get an error."""
    config = uvicorn.Config(
        app,
        http=_Connection,
        log_level="warning",
        lifespan="off",
        timeout_graceful_shutdown=_FAREWELL_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)

    def close(*_: object) -> None:
        server.should_exit = desk.is_closing = True

    with handlers_kept(numbers := stop_signals()):
        for number in numbers:
            signal.signal(number, close)
        thread.start()
        desk.work(thread.is_alive, warn)
    if not desk.is_closing:
        raise ErnieKitError("The server has stopped by itself. The lines above have the cause.")
