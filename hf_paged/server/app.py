"""The routes, and who may use them."""

import hmac
import ipaddress
import time
from typing import Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from hf_paged.server import tokens
from hf_paged.server.admission import Admission
from hf_paged.server.exchange import Completion, Lookup, Server, as_api_error, error_response
from hf_paged.server.metrics import Metrics
from hf_paged.server.protocol import ApiError
from hf_paged.server.replies import ChatReply, TextReply
from hf_paged.server.responses import ResponseReply
from hf_paged.server.service import Service
from hf_paged.server.startup import KEY_VARIABLE
from hf_paged.session import Session

STALL_SECONDS = 30.0


def build_app(
    session: Session,
    name: str | None,
    key: str | None,
    max_queue: int,
    base_adapter: str | None = None,
    address: str | None = None,
) -> FastAPI:
    """With the `address` that it listens on and no key, it refuses what a web page could make a browser send."""
    service, admission, created = Service(session, name, base_adapter), Admission(max_queue), int(time.time())
    server = Server(service, admission, Metrics(session, lambda: admission.queue.used))

    async def check_client(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if key and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode())):
            message = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
            raise ApiError(message, status=401, code="invalid_api_key")
        if address and not key:
            _check_site(request, _is_loopback(address))

    async def refuse(_: Request, error: Exception) -> Response:
        return error_response(as_api_error(error))

    def describe(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": created, "owned_by": "hf_paged"}

    app = FastAPI(openapi_url=None, exception_handlers={ApiError: refuse, HTTPException: refuse})
    guarded = APIRouter(dependencies=[Depends(check_client)])

    @app.get("/health")
    async def health() -> dict[str, str]:
        if (seconds := session.stalled_seconds()) > STALL_SECONDS:
            raise ApiError(f"the engine has not advanced for {seconds:.0f} seconds: restart the server", status=503)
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
        return Completion(server, TextReply)

    @guarded.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Completion(server, ChatReply)

    @guarded.post("/v1/responses")
    async def responses() -> Response:
        return Completion(server, ResponseReply)

    @guarded.post("/tokenize")
    async def tokenize() -> Response:
        return Lookup(server, tokens.tokenize)

    @guarded.post("/detokenize")
    async def detokenize() -> Response:
        return Lookup(server, tokens.detokenize)

    app.include_router(guarded)
    return app


def _check_site(request: Request, is_local: bool) -> None:
    """A page of another site names itself in Origin, or in Host if its name has been pointed at this machine."""
    host, origin = _host_name(f"//{request.headers.get('host', 'localhost')}"), request.headers.get("origin")
    if is_local and not _is_loopback(host):
        found = f"the Host {host!r:.100}"
    elif origin is not None and _host_name(origin) != host and not _is_loopback(_host_name(origin)):
        found = f"the Origin {origin!r:.100}"
    else:
        return
    raise ApiError(f"a server with no key refuses {found}: set {KEY_VARIABLE} to allow other sites", status=403)


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
