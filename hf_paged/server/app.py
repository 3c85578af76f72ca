"""The routes, the key, the limit of the queue, and the life of one request from its first byte to its last."""

import asyncio
import hmac
import json
import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from hf_paged.errors import BadRowError, CapacityError, RowCapacityError, UnsupportedError, is_out_of_memory
from hf_paged.server.metrics import Metrics
from hf_paged.server.protocol import MAX_BODY, ApiError, Body, ChatBody, TextBody, read_body
from hf_paged.server.replies import ChatReply, Reply, TextReply
from hf_paged.server.service import Service
from hf_paged.session import Delta, Session

logger = logging.getLogger("hf_paged")

PATIENCE_SECONDS = 60.0  # for a client that has stopped sending its body, or reading its stream
MAX_INLINE = 64  # tokens that the event loop turns into text itself
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Server:
    """What the requests of one app share. Only its event loop changes it."""

    def __init__(self, service: Service, max_queue: int) -> None:
        self.service, self.max_queue = service, max_queue
        self.num_accepted = 0  # sequences
        self.metrics = Metrics(service.session, lambda: self.num_accepted)


def build_app(
    session: Session, name: str | None, key: str | None, max_queue: int, base_adapter: str | None = None
) -> FastAPI:
    server, created = Server(service := Service(session, name, base_adapter), max_queue), int(time.time())

    async def check_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if key and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode())):
            message = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
            raise ApiError(message, status=401, code="invalid_api_key")

    async def refuse(_: Request, error: Exception) -> Response:
        return _error_response(_as_api_error(error))

    def describe(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": created, "owned_by": "hf_paged"}

    app = FastAPI(openapi_url=None, exception_handlers={ApiError: refuse, HTTPException: refuse})
    guarded = APIRouter(dependencies=[Depends(check_key)])

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(server.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(describe, service.names))}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_name(name)
        return describe(name)

    @guarded.post("/v1/completions")
    async def completions() -> Response:
        return CompletionResponse(server, TextBody, TextReply)

    @guarded.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return CompletionResponse(server, ChatBody, ChatReply)

    app.include_router(guarded)
    return app


class CompletionResponse(Response):
    """One request for completions. A stream starts with its first token, so that an early error has its status."""

    def __init__(self, server: Server, body_kind: type[Body], reply_kind: type[Reply]) -> None:
        super().__init__()
        self.server, self.body_kind, self.reply_kind = server, body_kind, reply_kind
        self.arrived_at, self.num_reserved, self.is_streaming = time.monotonic(), 0, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, patience = 499, PATIENCE_SECONDS
        try:
            self._reserve(1)
            data = await _read(Request(scope, receive))
            ending = await _unless_disconnected(self._answer(data, send), receive)
            status = 200
        except ClientDisconnect:
            return
        except (Exception, asyncio.CancelledError) as error:
            refusal, patience = _as_api_error(error), 1.0
            status, ending = refusal.status, _event(refusal.body) if self.is_streaming else _error_response(refusal)
        finally:
            self._reserve(0)
            self.server.metrics.requests.labels(status).inc()
        with suppress(OSError):
            async with asyncio.timeout(patience):
                if isinstance(ending, Response):
                    await ending(scope, receive, send)
                else:
                    await send({"type": "http.response.body", "body": ending})

    def _reserve(self, count: int) -> None:
        server = self.server
        if count > server.max_queue:
            raise ApiError(f"this asks for {count:,} completions, and the limit is {server.max_queue:,}: split it", "n")
        if count > self.num_reserved and server.num_accepted + count - self.num_reserved > server.max_queue:
            message = f"the queue of {server.max_queue:,} sequences is full: try again shortly"
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        server.num_accepted += count - self.num_reserved
        self.num_reserved = count

    async def _answer(self, data: bytes, send: Send) -> Response | bytes:
        """Return the response, or the end of the stream."""
        service = self.server.service
        body = await asyncio.to_thread(read_body, self.body_kind, data)
        self._reserve(len(prompts := service.prompts_of(body)) * body.n)
        reply = await asyncio.to_thread(
            lambda: self.reply_kind(service, body, service.stream_for(body, prompts, self.arrived_at))
        )
        deltas: list[Delta] = []
        async with aclosing(aiter(reply.stream)) as updates:
            async for update in updates:
                if body.stream:
                    await self._stream(reply, update, send)
                else:
                    deltas += update
        if body.stream:
            ending = _event(reply.wrap([], True)) * body.stream_options.include_usage + b"data: [DONE]\n\n"
        else:
            ending = await _rendering(reply, deltas, lambda: _json(reply.wrap(reply.add(deltas), True)))
        self._measure(reply)
        return ending if body.stream else Response(ending, media_type="application/json")

    async def _stream(self, reply: Reply, deltas: list[Delta], send: Send) -> None:
        def render() -> bytes:
            return b"".join(_event(reply.wrap([choice], False)) for choice in reply.add(deltas))

        events = await _rendering(reply, deltas, render)
        if not self.is_streaming:
            self.is_streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await send({"type": "http.response.body", "body": events, "more_body": True})
        except OSError:  # as a timeout is
            raise ClientDisconnect from None

    def _measure(self, reply: Reply) -> None:
        if (taken := reply.stream.taken).route:
            self.server.metrics.routes.labels(taken.route, taken.backend or "").inc()
        if (first := reply.stream.first_token_at) is not None:
            self.server.metrics.first_token.observe(first - self.arrived_at)
            longest = max(len(sample.tokens) for row in reply.stream.rows for sample in row.samples or ())
            if longest > 1:
                self.server.metrics.per_token.observe((time.monotonic() - first) / (longest - 1))


async def _read(request: Request) -> bytes:
    too_large, data = ApiError(f"the body is over the limit of {MAX_BODY:,} bytes", status=413), bytearray()
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > MAX_BODY:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {PATIENCE_SECONDS:.0f} seconds", status=408) from None
    return bytes(data)


async def _unless_disconnected(answer: Awaitable[Response | bytes], receive: Receive) -> Response | bytes:
    """After the body, the only message left to receive is that the client has gone."""
    answering, listening = asyncio.ensure_future(answer), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([answering, listening], return_when=asyncio.FIRST_COMPLETED)
    finally:
        listening.cancel()
        if answering.cancel():
            await asyncio.wait([answering])
    if answering.cancelled():
        raise ClientDisconnect
    return answering.result()


async def _rendering(reply: Reply, deltas: list[Delta], render: Callable[[], bytes]) -> bytes:
    is_small = reply.stream.scores_prompts is None and sum(len(delta.tokens) for delta in deltas) <= MAX_INLINE
    return render() if is_small else await asyncio.to_thread(render)


def _as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return ApiError("the server is shutting down: try again once it is back", status=503)
    if isinstance(error, HTTPException):
        routes = "/v1/chat/completions and /v1/completions by POST; /v1/models, /metrics and /health by GET"
        return ApiError(f"{error.detail}. This server has {routes}", status=error.status_code)
    if isinstance(error, BadRowError | RowCapacityError | UnsupportedError):
        return ApiError(str(error))
    if isinstance(error, CapacityError) or is_out_of_memory(error):
        return ApiError("the server is short of memory: try again, or ask for fewer tokens", status=503)
    frames = "".join(traceback.format_tb(error.__traceback__))  # its message may quote a prompt
    logger.error("hf_paged: a request failed with %s at\n%s", type(error).__name__, frames)
    return ApiError(f"the request failed with {type(error).__name__}: the server's log says where", status=500)


def _error_response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return Response(_json(error.body), error.status, headers, "application/json")


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _event(value: Any) -> bytes:
    return b"data: " + _json(value) + b"\n\n"
