"""The gateway's HTTP routes."""

import logging
import math
import time
from contextlib import suppress
from functools import partial
from itertools import product
from typing import get_args

import anyio
from prometheus_client import generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ...schemas.errors import SetupError
from ..api.openai.errors import HttpError, bad_request, internal, unavailable, unknown_model
from ..api.openai.parser import Call, Endpoint, parse_call
from ..broker.connection import ApiError
from ..client import Client
from ..config.deployment import GatewayView
from ..observability.alarms import AlarmName, alarm, why_unhealthy
from ..observability.logging import about_request
from ..observability.metrics import ALARMS, HTTP_CALLS
from ..observability.tracing import traceparent_in
from ..workers.base import Context
from ..workers.turns import TenantTurns
from . import metrics
from .auth import Authenticator
from .bodies import OpenBodies
from .completions import CompletionHandler
from .discovery import BROKER, WorkerRegistry, describe_missing

log = logging.getLogger(__name__)

# A larger body is parsed on a thread, because parsing it would stall the other streams.
_SMALL_BODY_BYTES = 32 * 1024
_RECORD_TIMEOUT_S = 1.0
_MODEL_CARD_MAX_AGE_S = 10.0
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_DRAINING = "The gateway is shutting down."


class Gateway:
    def __init__(self, context: Context, auth: Authenticator, deployment: GatewayView) -> None:
        self._context, self._auth, self._deployment = context, auth, deployment
        self._connection = context.streams.connection
        self._registry = WorkerRegistry(self._connection, deployment)
        self._started_at = int(time.time())
        self._draining = False
        self._bodies, self._parsing = OpenBodies(), TenantTurns(1)
        self.handlers: set[CompletionHandler] = set()

    def application(self) -> ASGIApp:
        routes = [
            Route("/v1/chat/completions", partial(self._complete, "chat"), methods=["POST"]),
            Route("/v1/completions", partial(self._complete, "text"), methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/health", self._health),
            Route("/live", self._live),
            Route("/metrics", self._metrics),
            Route("/get_world_size", self._world_size),
        ]
        handlers = dict.fromkeys((HttpError, HTTPException, Exception), _error_response)
        application = Starlette(routes=routes, exception_handlers=handlers)
        if not self._auth.origins:
            return application
        return CORSMiddleware(
            application,
            allow_origins=self._auth.origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("x-request-id", "x-should-retry", "retry-after"),
        )

    def end_calls(self) -> None:
        self._draining = True
        for handler in self.handlers:
            handler.end(unavailable(_DRAINING))

    async def _complete(self, endpoint: Endpoint, request: Request) -> ASGIApp:
        try:
            tenant = self._auth.tenant_of(request.headers)
            call = await self._read_call(endpoint, tenant, request)
            self._bodies.check_room(tenant, _size_of(call))
            if self._draining or not self._connection.connected:
                raise unavailable(_DRAINING if self._draining else describe_missing(BROKER))
        except HttpError as error:
            HTTP_CALLS.labels(error.status).inc()
            log.info("%s %d %s", request.scope["path"], error.status, error.code)
            # The parser's frames hold the whole body, in a cycle that is seldom collected.
            error.__traceback__ = error.__context__ = None
            return await _error_response(request, error)
        return partial(self._handle, call, tenant, traceparent_in(request.headers))

    async def _read_call(self, endpoint: Endpoint, tenant: str, request: Request) -> Call:
        body = await self._bodies.read(tenant, request, self._connection.max_payload)
        with self._bodies.holding(tenant, len(body)):
            await self._served_model()
            read = partial(parse_call, endpoint, body, request.headers, self._deployment.known_model)
            if len(body) <= _SMALL_BODY_BYTES:
                return read()
            async with self._parsing.turn(tenant):
                return await anyio.to_thread.run_sync(read)

    async def _handle(
        self, call: Call, tenant: str, parent: str | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        context, began = self._context, time.monotonic()
        with context.spans.under(parent, tenant, call.id) as traceparent, about_request(tenant, call.id, traceparent):
            client = Client._over(self._connection, tenant)
            handler = CompletionHandler(call, client, context.streams, self._registry, self._served_model, traceparent)
            self.handlers.add(handler)
            try:
                with self._bodies.holding(tenant, _size_of(call)):
                    await handler(scope, receive, send)
            finally:
                self.handlers.remove(handler)
            HTTP_CALLS.labels(handler.status).inc()
            log.info("%s %d in %.3fs", scope["path"], handler.status, time.monotonic() - began)

    async def _list_models(self, request: Request) -> Response:
        self._auth.tenant_of(request.headers)
        return JSONResponse({"object": "list", "data": [await self._model_card()]})

    async def _one_model(self, request: Request) -> Response:
        self._auth.tenant_of(request.headers)
        card = await self._model_card()
        if request.path_params["name"] != card["id"]:
            raise unknown_model(str(card["id"]))
        return JSONResponse(card)

    async def _model_card(self) -> dict[str, object]:
        card = {
            "id": await self._served_model(),
            "object": "model",
            "created": self._started_at,
            "owned_by": "headrace",
        }
        # Discovery brings the running stages' context length, which the record may lack or have out of date.
        await self._registry.workers(_MODEL_CARD_MAX_AGE_S if self._deployment.current.max_model_len else 0)
        return card | {"max_model_len": self._deployment.current.max_model_len}

    async def _served_model(self) -> str:
        """A gateway that started first looks for the record on each call, so that it never lags behind the stages."""
        if self._deployment.record is None and self._connection.connected:
            # The runner's periodic check reports a record that contradicts our flags, and stops the process.
            with anyio.move_on_after(_RECORD_TIMEOUT_S), suppress(SetupError, ApiError):
                await self._deployment.check()
        return self._deployment.current.model

    async def _health(self, _: Request) -> Response:
        alarms = (alarm("worker_draining", _DRAINING),) if self._draining else await self._registry.alarms()
        listed = {"alarms": [each.model_dump() for each in alarms]} if alarms else {}
        if why := why_unhealthy(alarms):
            error = unavailable(why)
            return JSONResponse(error.body | listed, error.status, error.headers)
        return JSONResponse({"status": "ok"} | listed)

    async def _live(self, _: Request) -> Response:
        """It runs on the event loop, so a gateway that hangs fails by not answering."""
        if self._connection.closed.is_set():
            raise unavailable("The broker has closed the connection for good.")
        return JSONResponse({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        self._auth.tenant_of(request.headers)
        raised = {(each.name, each.blocking) for each in await self._registry.alarms()}
        for name, blocking in product(get_args(AlarmName), (True, False)):
            ALARMS.labels(name, str(blocking).lower()).set((name, blocking) in raised)
        workers = await self._registry.workers(math.inf)
        pages = await metrics.gather(self._connection, [each.worker for each in workers]) if workers else {}
        if (own := ("gateway", self._context.name)) not in pages:
            pages[own] = generate_latest()
        page = await anyio.to_thread.run_sync(metrics.merge, pages)
        return Response(page, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def _world_size(self, request: Request) -> Response:
        self._auth.tenant_of(request.headers)
        if (include_dp := _BOOLEANS.get(request.query_params.get("include_dp", "true").lower())) is None:
            raise bad_request("`include_dp` must be true or false.", "include_dp")
        await self._served_model()
        return JSONResponse({"world_size": self._deployment.topology.world_size(include_dp=include_dp)})


def _size_of(call: Call) -> int:
    return len(call.shared_json) * len(call.choices)


async def _error_response(_: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        message = "There is no such route. This server has /v1/chat/completions, /v1/completions and /v1/models."
        if error.status_code == 405:
            message = f"This route takes {headers['Allow']}."
        error = HttpError(error.status_code, "unknown_route", message)
    refusal = error if isinstance(error, HttpError) else internal()
    return JSONResponse(refusal.body, refusal.status, refusal.headers | headers)
