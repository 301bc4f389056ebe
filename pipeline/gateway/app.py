"""The routes."""

import logging
import time
from functools import partial

import anyio
from prometheus_client import generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ..api.openai.errors import HttpError, bad_request, hung_up, internal, unavailable, unknown_model
from ..api.openai.parser import Call, Endpoint, read_call
from ..client import Client
from ..observability.logging import about_request
from ..observability.metrics import HTTP_CALLS
from ..observability.tracing import traceparent_in
from ..workers.base import Context
from . import metrics
from .auth import Authenticator
from .completions import Relay
from .registry import BROKER, WorkerRegistry, absence

log = logging.getLogger(__name__)

_BODY_S = 60.0
# Checking a larger body takes long enough to make the other streams stutter.
_SMALL_BODY_BYTES = 32 * 1024
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_LEAVING = "The gateway is shutting down."


class Gateway:
    def __init__(self, context: Context, door: Authenticator) -> None:
        self._context, self._door = context, door
        self._connection, self._model = context.streams.connection, context.startup.settings.model_name
        self._roll = WorkerRegistry(self._connection)
        self._started_at = int(time.time())
        self._leaving = False
        self.relays: set[Relay] = set()

    def application(self) -> ASGIApp:
        routes = [
            Route("/v1/chat/completions", partial(self._complete, "chat"), methods=["POST"]),
            Route("/v1/completions", partial(self._complete, "text"), methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
            Route("/get_world_size", self._world_size),
        ]
        handlers = dict.fromkeys((HttpError, HTTPException, Exception), _refuse)
        application = Starlette(routes=routes, exception_handlers=handlers)
        if not self._door.origins:
            return application
        return CORSMiddleware(
            application,
            allow_origins=self._door.origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("x-request-id", "x-should-retry", "retry-after"),
        )

    def end_calls(self) -> None:
        self._leaving = True
        for relay in self.relays:
            relay.end(unavailable(_LEAVING))

    async def _complete(self, endpoint: Endpoint, request: Request) -> ASGIApp:
        try:
            tenant = self._door.tenant_of(request.headers)
            body = await _read_body(request, self._connection.max_payload)
            read = partial(read_call, endpoint, body, request.headers, self._model)
            call = read() if len(body) <= _SMALL_BODY_BYTES else await anyio.to_thread.run_sync(read)
            if self._leaving or not self._connection.connected:
                raise unavailable(_LEAVING if self._leaving else absence(BROKER))
        except HttpError as error:
            HTTP_CALLS.labels(error.status).inc()
            log.info("%s %d %s", request.scope["path"], error.status, error.code)
            raise
        return partial(self._relay, call, tenant, traceparent_in(request.headers))

    async def _relay(
        self, call: Call, tenant: str, parent: str | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        context, began = self._context, time.monotonic()
        with context.spans.under(parent, tenant, call.id) as traceparent, about_request(tenant, call.id, traceparent):
            relay = Relay(
                call, Client._over(self._connection, tenant), context.streams, self._roll, self._model, traceparent
            )
            self.relays.add(relay)
            try:
                await relay(scope, receive, send)
            finally:
                self.relays.remove(relay)
            HTTP_CALLS.labels(relay.status).inc()
            log.info("%s %d in %.3fs", scope["path"], relay.status, time.monotonic() - began)

    async def _list_models(self, request: Request) -> Response:
        self._door.tenant_of(request.headers)
        return JSONResponse({"object": "list", "data": [self._describe_model()]})

    async def _one_model(self, request: Request) -> Response:
        self._door.tenant_of(request.headers)
        if request.path_params["name"] != self._model:
            raise unknown_model(self._model)
        return JSONResponse(self._describe_model())

    def _describe_model(self) -> dict[str, object]:
        card = {"id": self._model, "object": "model", "created": self._started_at, "owned_by": "headrace"}
        return card | {"max_model_len": self._context.startup.max_model_len}

    async def _health(self, _: Request) -> Response:
        if missing := await self._roll.missing():
            raise unavailable(" ".join(map(absence, missing)))
        return JSONResponse({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        self._door.tenant_of(request.headers)
        workers = await self._roll.workers()
        pages = await metrics.gather(self._connection, [each.worker for each in workers]) if workers else {}
        if (own := ("gateway", self._context.name)) not in pages:
            pages[own] = generate_latest()
        page = await anyio.to_thread.run_sync(metrics.merge, pages)
        return Response(page, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def _world_size(self, request: Request) -> Response:
        self._door.tenant_of(request.headers)
        if (include_dp := _BOOLEANS.get(request.query_params.get("include_dp", "true").lower())) is None:
            raise bad_request("`include_dp` must be true or false.", "include_dp")
        return JSONResponse({"world_size": self._context.startup.topology.world_size(include_dp=include_dp)})


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = HttpError(413, "too_large", f"The body is over {limit} bytes, the broker's limit for a message.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        with anyio.fail_after(_BODY_S):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
    except ClientDisconnect:
        raise hung_up() from None
    except TimeoutError:
        raise HttpError(408, "timeout", f"The body did not arrive within {_BODY_S:g} s.", retryable=True) from None
    return bytes(body)


async def _refuse(_: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        message = "There is no such route. This server has /v1/chat/completions, /v1/completions and /v1/models."
        if error.status_code == 405:
            message = f"This route takes {headers['Allow']}."
        error = HttpError(error.status_code, "unknown_route", message)
    refusal = error if isinstance(error, HttpError) else internal()
    return JSONResponse(refusal.body, refusal.status, refusal.headers | headers)
