"""The listening socket, and the two threads: uvicorn's, and this one for the model."""

import signal
import socket
import threading
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from erniekit.errors import ConfigError, ErnieKitError
from erniekit.serving.desk import Desk
from erniekit.signals import STOP_SIGNALS, handlers_kept

_FAREWELL_SECONDS = 3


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
        app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_FAREWELL_SECONDS
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)

    def close(*_: object) -> None:
        server.should_exit = desk.is_closing = True

    with handlers_kept(STOP_SIGNALS):
        for number in STOP_SIGNALS:
            signal.signal(number, close)
        thread.start()
        desk.work(thread.is_alive, warn)
    if not desk.is_closing:
        raise ErnieKitError("The server has stopped by itself. The lines above have the cause.")
