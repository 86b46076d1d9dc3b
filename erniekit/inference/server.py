"""The OpenAI-compatible HTTP server, with its limits on who may ask, how much and how fast."""

import asyncio
import contextlib
import ipaddress
import json
import queue
import secrets
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from erniekit.data.tokenization.replies import Reply
from erniekit.errors import ConfigError, ErnieKitError, NotFinite
from erniekit.inference.engine import Responder
from erniekit.inference.openai_protocol import APIError, ChatRequest, Completion
from erniekit.inference.request import GenerationRequest
from erniekit.utils.process import handlers_kept, stop_signals
from erniekit.utils.text import excerpt

# WAS-MODULE-DOC Between the server's thread and the model's: rows go in, and their progress comes
# back.


if TYPE_CHECKING:
    from erniekit.inference.scheduler import Scheduler

_IDLE_SECONDS = 0.2


class Update(NamedTuple):
    reply: Reply
    is_last: bool


Listener = Callable[[Update | APIError], object]


class EngineLoop:
    def __init__(self, responder: Responder, batcher: "Scheduler") -> None:
        self._responder, self._batcher = responder, batcher
        #: A row with its listener, or with None as it leaves.
        self._changes: queue.SimpleQueue[tuple[GenerationRequest, Listener | None]] = (
            queue.SimpleQueue()
        )
        self._listeners: dict[GenerationRequest, Listener] = {}
        self.is_closing = False

    def enter(self, row: GenerationRequest, listener: Listener) -> None:
        self._changes.put((row, listener))

    def leave(self, row: GenerationRequest) -> None:
        self._changes.put((row, None))

    def work(self, goes_on: Callable[[], bool], warn: Callable[[str], None]) -> None:
        """In the thread that loaded the model. Once `is_closing` is set, it answers no more."""
        while goes_on():
            self._take_changes(_IDLE_SECONDS)
            if self.is_closing:
                self._fail_all(APIError(503, "The server is shutting down."))
            elif self._listeners:
                try:
                    with self._responder.computing():
                        self._answer(warn)
                except ErnieKitError as error:  # Out of memory. Smaller requests may still fit.
                    warn(f"Warning: {error}")
                    self._fail_all(APIError(503, str(error), "out_of_memory"))

    def _answer(self, warn: Callable[[str], None]) -> None:
        while self._listeners and not self.is_closing:
            for row in self._batcher.step():
                listener = self._listeners.pop(row) if row.finish_reason else self._listeners[row]
                try:
                    listener(Update(row.reply(), bool(row.finish_reason)))
                except NotFinite as error:
                    warn(f"Warning: {error}")
                    listener(APIError(500, str(error), "not_finite"))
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

    def _fail_all(self, refusal: APIError) -> None:
        while self._listeners:
            row, listener = self._listeners.popitem()
            self._batcher.remove(row)
            listener(refusal)


# WAS-MODULE-DOC Keeping web pages away from a server that was meant for this machine's programs.
#
# A page can send a simple POST to any address, and then names itself in `Origin`. It can also point
# its own name at 127.0.0.1, and then that name is in `Host`.


class OriginPolicy(NamedTuple):
    on_loopback: bool
    #: Further host names, in lower case.
    allowed: Collection[str] = ()

    def check(self, headers: Mapping[str, str]) -> None:
        host, port = host_and_port(headers.get("host", "localhost"))
        if self.on_loopback and not (_is_loopback(host) or host in self.allowed):
            raise _foreign("Host", headers["host"])
        if "origin" in headers:
            page, page_port = host_and_port(headers["origin"])
            is_here = page == host or (_is_loopback(page) and _is_loopback(host))
            if not (page and ((is_here and page_port == port) or page in self.allowed)):
                raise _foreign("Origin", headers["origin"])


def host_and_port(address: str) -> tuple[str, int | None]:
    """Of a URL or a bare `host:port`. The host is empty where it is malformed."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        if "@" not in parts.netloc:
            return parts.hostname or "", parts.port
    return "", None


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _foreign(header: str, value: str) -> APIError:
    return APIError(
        403,
        f"The {header} {excerpt(value)} is not this server's. If it is your proxy or page, start "
        "the server with --allow-host and that name.",
        "foreign_origin",
    )


# WAS-MODULE-DOC The routes, with the limits on who may ask, how much, and how many at once.


MAX_REQUEST_BYTES, MAX_BYTES_WITH_IMAGES = 4 << 20, 32 << 20
#: How long a client may send nothing of its request, or take nothing of its answer.
STALLED_SECONDS = 10
#: How long an upload may take in all, and how fast it must be once STALLED_SECONDS are over.
_UPLOAD_SECONDS, _LEAST_BYTES_A_SECOND = 60, 10_000
_READING_THREADS = 4
_LEFT = APIError(499, "The client has left.")


def build_app(
    desk: EngineLoop,
    read: Callable[[bytes], tuple[ChatRequest, GenerationRequest]],
    *,
    name: str,
    api_key: str | None,
    origins: OriginPolicy,
    places: int,
    takes_images: bool = False,
) -> FastAPI:
    """`places` is how many requests may be arriving, waiting or answered at once."""

    async def check_client(request: Request) -> None:
        origins.check(request.headers)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if api_key and not secrets.compare_digest(given, api_key.encode()):
            raise APIError(401, "The API key is missing or wrong.", "invalid_api_key")

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_client)])
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "erniekit"}
    reading, free = ThreadPoolExecutor(_READING_THREADS), _Places(places)

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [model]})

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        if asked != name:
            raise APIError(404, f"The only model here is {name}.", "model_not_found", "model")
        return _json(model)

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        limit = MAX_BYTES_WITH_IMAGES if takes_images else MAX_REQUEST_BYTES
        with contextlib.ExitStack() as stack:
            stack.enter_context(free.one())
            body = await _body(request, limit)
            asked, row = await asyncio.get_running_loop().run_in_executor(reading, read, body)
            updates = stack.enter_context(_at_the_desk(desk, row, request))
            completion = Completion(asked, row, name)
            if asked.stream:
                return _Events(_events(completion, updates), stack.pop_all())
            while not (update := await _next(updates)).is_last:
                pass
            return _json(completion.whole(update.reply))

    for kind in (APIError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


class _Places:
    def __init__(self, count: int) -> None:
        self._free = count

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        if not self._free:
            raise APIError(429, "The queue is full. Try again in a moment.", "rate_limit_exceeded")
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1


class _Events(StreamingResponse):
    """Gives up the request's place however it ends, also before its first event."""

    def __init__(self, events: AsyncIterator[str], held: contextlib.ExitStack) -> None:
        super().__init__(
            events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            await asyncio.wait_for(send(message), STALLED_SECONDS)

        with self._held, contextlib.suppress(OSError, asyncio.TimeoutError):
            await self.stream_response(send_in_time)


@contextlib.contextmanager
def _at_the_desk(
    desk: EngineLoop, row: GenerationRequest, request: Request
) -> Iterator[asyncio.Queue[Any]]:
    """The queue gets the row's updates, and a refusal if the client leaves."""
    loop, updates = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def put(update: Update | APIError) -> None:
        # Each update holds all before it, so a slow client needs only the newest.
        while not updates.empty():
            updates.get_nowait()
        updates.put_nowait(_LEFT if watcher.done() else update)

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        desk.leave(row)
        put(_LEFT)

    watcher = loop.create_task(watch())
    desk.enter(row, lambda update: loop.is_closed() or loop.call_soon_threadsafe(put, update))
    try:
        yield updates
    finally:
        watcher.cancel()
        desk.leave(row)


async def _next(updates: asyncio.Queue[Any]) -> Update:
    if isinstance(update := await updates.get(), APIError):
        raise update.with_traceback(None)
    return update


async def _events(completion: Completion, updates: asyncio.Queue[Any]) -> AsyncIterator[str]:
    yield f"data: {json.dumps(completion.first_chunk())}\n\n"
    is_last = False
    while not is_last:
        try:
            reply, is_last = await _next(updates)
        except APIError as refusal:
            yield f"data: {json.dumps(refusal.body)}\n\n"
            return
        for chunk in completion.chunks(reply, is_last):
            yield f"data: {json.dumps(chunk)}\n\n"
    yield "data: [DONE]\n\n"


async def _body(request: Request, limit: int) -> bytes:
    too_large = APIError(413, f"The request is over {limit >> 20} MiB.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body, parts, start = bytearray(), request.stream(), time.monotonic()
    while True:
        allowed = min(_UPLOAD_SECONDS, STALLED_SECONDS + len(body) / _LEAST_BYTES_A_SECOND)
        seconds = min(STALLED_SECONDS, start + allowed - time.monotonic())
        try:
            part = await asyncio.wait_for(anext(parts), seconds)
        except asyncio.TimeoutError:
            raise APIError(408, "The request did not arrive in time.", "request_timeout") from None
        if not part:
            return bytes(body)
        body += part
        if len(body) > limit:
            raise too_large


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions and GET /v1/models"
        error = APIError(error.status_code, f"{error.detail}. This server has {routes}.")
    elif isinstance(error, ClientDisconnect):
        error = _LEFT
    elif not isinstance(error, APIError):
        error = APIError(500, "The server failed on this request. Its log has the cause.")
    response = _json(error.body, error.status)
    if error.status == 408:
        response.headers["Connection"] = "close"
    if error.status == 429:
        response.headers["Retry-After"] = "1"
    return response


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")


# WAS-MODULE-DOC The listening socket, and the two threads: uvicorn's, and this one for the model.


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


def serve(
    app: FastAPI, desk: EngineLoop, listener: socket.socket, warn: Callable[[str], None]
) -> None:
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
