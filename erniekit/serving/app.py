"""The routes, with the limits on who may ask, how much, and how many at once."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from erniekit.inference.rows import Row
from erniekit.serving.desk import Desk, Update
from erniekit.serving.origins import OriginPolicy
from erniekit.serving.requests import ChatRequest, Refusal
from erniekit.serving.responses import Completion

MAX_REQUEST_BYTES, MAX_BYTES_WITH_PICTURES = 4 << 20, 32 << 20
#: How long a client may send nothing of its request, or take nothing of its answer.
STALLED_SECONDS = 10
#: How long an upload may take in all, and how fast it must be once STALLED_SECONDS are over.
_UPLOAD_SECONDS, _LEAST_BYTES_A_SECOND = 60, 10_000
_READING_THREADS = 4
_LEFT = Refusal(499, "The client has left.")


def build_app(
    desk: Desk,
    read: Callable[[bytes], tuple[ChatRequest, Row]],
    *,
    name: str,
    api_key: str | None,
    origins: OriginPolicy,
    places: int,
    takes_pictures: bool = False,
) -> FastAPI:
    """`places` is how many requests may be arriving, waiting or answered at once."""

    async def check_client(request: Request) -> None:
        origins.check(request.headers)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if api_key and not secrets.compare_digest(given, api_key.encode()):
            raise Refusal(401, "The API key is missing or wrong.", "invalid_api_key")

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_client)])
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "erniekit"}
    reading, free = ThreadPoolExecutor(_READING_THREADS), _Places(places)

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [model]})

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        if asked != name:
            raise Refusal(404, f"The only model here is {name}.", "model_not_found", "model")
        return _json(model)

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        limit = MAX_BYTES_WITH_PICTURES if takes_pictures else MAX_REQUEST_BYTES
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

    for kind in (Refusal, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


class _Places:
    def __init__(self, count: int) -> None:
        self._free = count

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        if not self._free:
            raise Refusal(429, "The queue is full. Try again in a moment.", "rate_limit_exceeded")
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
def _at_the_desk(desk: Desk, row: Row, request: Request) -> Iterator[asyncio.Queue[Any]]:
    """The queue gets the row's updates, and a refusal if the client leaves."""
    loop, updates = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def put(update: Update | Refusal) -> None:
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
    if isinstance(update := await updates.get(), Refusal):
        raise update.with_traceback(None)
    return update


async def _events(completion: Completion, updates: asyncio.Queue[Any]) -> AsyncIterator[str]:
    yield f"data: {json.dumps(completion.first_chunk())}\n\n"
    is_last = False
    while not is_last:
        try:
            reply, is_last = await _next(updates)
        except Refusal as refusal:
            yield f"data: {json.dumps(refusal.body)}\n\n"
            return
        for chunk in completion.chunks(reply, is_last):
            yield f"data: {json.dumps(chunk)}\n\n"
    yield "data: [DONE]\n\n"


async def _body(request: Request, limit: int) -> bytes:
    too_large = Refusal(413, f"The request is over {limit >> 20} MiB.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body, parts, start = bytearray(), request.stream(), time.monotonic()
    while True:
        allowed = min(_UPLOAD_SECONDS, STALLED_SECONDS + len(body) / _LEAST_BYTES_A_SECOND)
        seconds = min(STALLED_SECONDS, start + allowed - time.monotonic())
        try:
            part = await asyncio.wait_for(anext(parts), seconds)
        except asyncio.TimeoutError:
            raise Refusal(408, "The request did not arrive in time.", "request_timeout") from None
        if not part:
            return bytes(body)
        body += part
        if len(body) > limit:
            raise too_large


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions and GET /v1/models"
        error = Refusal(error.status_code, f"{error.detail}. This server has {routes}.")
    elif isinstance(error, ClientDisconnect):
        error = _LEFT
    elif not isinstance(error, Refusal):
        error = Refusal(500, "The server failed on this request. Its log has the cause.")
    response = _json(error.body, error.status)
    if error.status == 408:
        response.headers["Connection"] = "close"
    if error.status == 429:
        response.headers["Retry-After"] = "1"
    return response


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")
