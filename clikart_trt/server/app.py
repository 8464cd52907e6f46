"""The HTTP side: routes, guards and server-sent events."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from clikart_trt.server.options import ServerOptions, is_loopback
from clikart_trt.server.protocol import SMALL_BODY, ApiError, Body, ChatBody, CompletionBody
from clikart_trt.server.responses import ResponsesBody

if TYPE_CHECKING:
    from prometheus_client.core import Metric
    from starlette.types import Receive, Scope, Send

    from clikart_trt.server.pieces import Piece

BODIES_AT_ONCE = 128
"""The memory that bodies may take on their way in, counted in those of the largest size."""

JSON_HEADERS = [(b"content-type", b"application/json")]
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Responder(Protocol):
    """A `Service`, here or behind Ray."""

    async def describe(self) -> dict[str, Any]: ...

    async def measure(self) -> list[Metric]: ...

    def respond(self, body: Body) -> AsyncGenerator[Piece, None]: ...


def create_app(service: Responder, options: ServerOptions, **settings: Any) -> FastAPI:
    """`settings` go to FastAPI."""
    app = FastAPI(openapi_url=None, **settings)
    bodies = _BodyReader(options)

    async def guard(request: Request) -> None:
        _authorize(request, options)

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(guard)])

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return _Generation(service, await bodies.read(request, CompletionBody))

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return _Generation(service, await bodies.read(request, ChatBody))

    @v1.post("/responses")
    async def responses(request: Request) -> Response:
        return _Generation(service, await bodies.read(request, ResponsesBody))

    @v1.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [await service.describe()]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        card = await service.describe()
        if name != card["id"]:
            raise ApiError(404, f"There is no model {name!r} here.", "model", "model_not_found")
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        await service.describe()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", dependencies=[Depends(guard)])
    async def metrics() -> Response:
        families = await service.measure()
        collector: Any = SimpleNamespace(collect=lambda: families)
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(
                error.status_code, f"{error.detail}: {request.method} {request.url.path}"
            )
        return _error_response(error)

    app.include_router(v1)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _authorize(request: Request, options: ServerOptions) -> None:
    if options.api_key:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        # Headers arrive decoded as Latin-1, so this gives back the bytes that were sent.
        right = secrets.compare_digest(key.encode("latin-1"), options.api_key.encode())
        if scheme.lower() != "bearer" or not right:
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
    elif not options.allow_unauthenticated and not is_loopback(request.url.hostname or ""):
        # A web page can point its own host name at loopback, and the browser would then let it in.
        raise ApiError(
            403,
            "With no API key, this server answers only to localhost. To use another host name, "
            "start it with --api-key or --allow-unauthenticated.",
        )


class _BodyReader:
    def __init__(self, options: ServerOptions) -> None:
        self._limit = options.max_body_bytes
        self._held = 0
        """Bytes of the bodies that are coming in, or waiting for the parser."""
        self._parser = ThreadPoolExecutor(1)

    async def read(self, request: Request, kind: type[Body]) -> Body:
        # A browser sends other types across origins without asking first.
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise ApiError(415, "Send the body with the header Content-Type: application/json.")
        too_large = ApiError(413, f"The body is larger than {self._limit} bytes.")
        if int(request.headers.get("content-length", 0)) > self._limit:
            raise too_large
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                self._held += len(chunk)
                if len(body) > self._limit:
                    raise too_large
                if len(body) > SMALL_BODY and self._held > BODIES_AT_ONCE * self._limit:
                    raise ApiError(503, "Too many large bodies are coming in. Try again shortly.")
            raw = bytes(body).removeprefix(b"\xef\xbb\xbf")  # Windows tools write a byte order mark
            if len(raw) <= SMALL_BODY:
                return kind.parse(raw)
            return await asyncio.wrap_future(self._parser.submit(kind.parse, raw))
        except ClientDisconnect:
            raise ApiError(400, "The body was cut short.") from None
        finally:
            self._held -= len(body)


def _error_response(error: Exception) -> Response:
    if not isinstance(error, ApiError):
        error = ApiError(500, "The server failed. Its log has the cause.")
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)


class _Generation(Response):
    """Generates while the client listens: a disconnect cancels it, even while it is queued.

    The status is sent with the first token, so that all that goes wrong before has its own.
    """

    def __init__(self, service: Responder, body: Body) -> None:
        super().__init__()
        self._replies = service.respond(body)
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answer = asyncio.create_task(self._answer(scope, receive, send))
        tasks = (answer, asyncio.create_task(disconnected()))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not answer.cancelled():
            answer.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, is_last: bool) -> None:
            body = text.encode()
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        async with aclosing(self._replies) as pieces:
            piece, events = await anext(pieces), 0
            if piece.is_last and not self._body.stream:  # so its length is known
                await Response(piece.text, media_type="application/json")(scope, receive, send)
                return
            headers = EVENT_HEADERS if self._body.stream else JSON_HEADERS
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            try:
                while not piece.is_last:
                    await write(*piece)
                    events += piece.text.endswith("\n\n")
                    piece = await anext(pieces)
            except ApiError as error:
                if not self._body.stream:
                    raise  # the connection breaks, and no client takes half a body for all
                await write(self._body.stream_end(error, events), True)
                return
        await write(*piece)
