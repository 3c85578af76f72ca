"""The life of one request, from its first byte to its last."""

import asyncio
import logging
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from hf_paged.errors import BadRowError, CapacityError, RowCapacityError, UnsupportedError, is_out_of_memory
from hf_paged.server import costs
from hf_paged.server.admission import SMALL_BODY, Admission
from hf_paged.server.costs import PATIENCE_SECONDS
from hf_paged.server.grammar_trial import GrammarTrials
from hf_paged.server.metrics import Metrics
from hf_paged.server.protocol import MAX_BODY, ApiError, Body, to_json
from hf_paged.server.replies import Reply
from hf_paged.server.service import Service

logger = logging.getLogger("hf_paged")

MAX_INLINE = 64  # tokens that the event loop turns into text itself
MAX_QUICK = 1 << 14  # tokens and log-probabilities, past which that counts as large work
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
ROUTES = (
    "/v1/chat/completions, /v1/completions, /v1/responses, /tokenize and /detokenize by POST; /v1/models, /metrics "
    "and /health by GET"
)


@dataclass
class Server:
    """What the requests of one app share."""

    service: Service
    admission: Admission
    metrics: Metrics
    trials: GrammarTrials = field(default_factory=GrammarTrials)


class Exchange(Response):
    """Reads a body, and sends the answer or the error. The work ends when the client leaves."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self.server, self.arrived_at, self._has_ended = server, time.monotonic(), threading.Event()
        self.streamed: Reply | None = None  # once its status has been sent

    async def answer(self, data: bytes, send: Send) -> bytes:
        """Return the response's JSON, or the end of its stream."""
        raise NotImplementedError

    def check(self) -> None:
        """For work on other threads."""
        if self._has_ended.is_set():
            raise CancelledError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, patience, ending = 499, PATIENCE_SECONDS, Response()
        try:
            answer = await _unless_disconnected(self.answer(await self._read(Request(scope, receive)), send), receive)
            status, ending = 200, Response(answer, media_type="application/json")
        except ClientDisconnect:
            return
        except (Exception, asyncio.CancelledError) as error:
            refusal, patience = as_api_error(error), 1.0
            status = refusal.status
            ending = Response(self.streamed.failure(refusal)) if self.streamed else error_response(refusal)
        finally:
            self._has_ended.set()
            self.server.admission.release(self)
            self.server.metrics.requests.labels(status).inc()
        with suppress(OSError):
            async with asyncio.timeout(patience):
                if self.streamed:
                    await send({"type": "http.response.body", "body": ending.body})
                else:
                    await ending(scope, receive, send)

    async def _read(self, request: Request) -> bytes:
        too_large, data = ApiError(f"the body is over the limit of {MAX_BODY:,} bytes", status=413), bytearray()
        if int(request.headers.get("content-length", 0)) > MAX_BODY:
            raise too_large
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                async for part in request.stream():
                    if len(data) + len(part) > MAX_BODY:
                        raise too_large
                    self.server.admission.hold_body(self, len(data) + len(part))
                    data += part
        except TimeoutError:
            raise ApiError(f"the body did not arrive within {PATIENCE_SECONDS:.0f} seconds", status=408) from None
        return bytes(data)


class Lookup(Exchange):
    """A request that needs no model, only its tokenizer."""

    def __init__(self, server: Server, work: Callable[[Service, bytes], Any]) -> None:
        super().__init__(server)
        self.work = work

    async def answer(self, data: bytes, send: Send) -> bytes:
        is_large = len(data) > SMALL_BODY or b"image_url" in data
        return await self.server.admission.run(lambda: to_json(self.work(self.server.service, data)), is_large)


class Completion(Exchange):
    """A stream starts with its first token, so that an early error has its status."""

    def __init__(self, server: Server, reply_kind: type[Reply]) -> None:
        super().__init__(server)
        self.reply_kind = reply_kind

    async def answer(self, data: bytes, send: Send) -> bytes:
        reply, admission = await self._start(data), self.server.admission
        async with aclosing(aiter(reply.stream)) as updates:
            async for deltas in updates:
                if (size := reply.size_of(deltas)) <= MAX_INLINE:
                    events = reply.add(deltas)
                else:
                    events = await admission.run(lambda own=deltas: reply.add(own), size > MAX_QUICK)  # type: ignore[misc]
                if reply.body.stream:
                    await self._send_events(reply, events, send)
        self.server.metrics.observe(reply.stream, self.arrived_at)
        return reply.end()

    async def _start(self, data: bytes) -> Reply:
        """Each step is paid for before it is taken."""
        service, admission = self.server.service, self.server.admission
        given = await admission.run(lambda: self.reply_kind.read(data), len(data) > SMALL_BODY)
        body: Body = given.as_completion()
        admission.hold_sequences(self, count := len(body.prompts) * body.n)
        is_large = len(data) > SMALL_BODY or body.has_images
        order = await admission.run(lambda: service.read(body, self.check), is_large)
        if order.grammars:
            costs.check_grammar(await self.server.trials.size_of(order.grammars), count)

        def begin() -> Reply:
            return self.reply_kind(service, given, order, service.start(order, self.arrived_at, self.check), self.check)

        return await admission.run(begin, is_large)

    async def _send_events(self, reply: Reply, events: bytes, send: Send) -> None:
        if self.streamed is None:
            self.streamed = reply
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await send({"type": "http.response.body", "body": events, "more_body": True})
        except OSError:  # as a timeout is
            raise ClientDisconnect from None


async def _unless_disconnected(answer: Awaitable[bytes], receive: Receive) -> bytes:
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


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return ApiError("the server is shutting down: try again once it is back", status=503)
    if isinstance(error, HTTPException):
        return ApiError(f"{error.detail}. This server has {ROUTES}", status=error.status_code)
    if isinstance(error, BadRowError | RowCapacityError | UnsupportedError):
        return ApiError(str(error))
    if isinstance(error, CapacityError) or is_out_of_memory(error):
        return ApiError("the server is short of memory: try again, or ask for fewer tokens", status=503)
    frames = "".join(traceback.format_tb(error.__traceback__))  # its message may quote a prompt
    logger.error("hf_paged: a request failed with %s at\n%s", type(error).__name__, frames)
    return ApiError(f"the request failed with {type(error).__name__}: the server's log says where", status=500)


def error_response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return Response(to_json(error.body), error.status, headers, "application/json")
