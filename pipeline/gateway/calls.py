"""What the routes that take a JSON body share: reading it in bounded memory, and running a request for it."""

import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import anyio
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ...schemas.request import load_body
from ..api.openai.errors import unavailable
from ..api.openai.parser import Call
from ..api.translation import Translation
from ..observability.logging import about_request
from ..observability.metrics import HTTP_CALLS
from ..observability.tracing import Spans, traceparent_in
from ..workers.service_discovery import RequestCounts
from ..workers.turns import TenantTurns
from .bodies import OpenBodies
from .completions import CompletionHandler
from .deployments import Deployment, Deployments
from .discovery import BROKER, describe_missing

log = logging.getLogger(__name__)
T = TypeVar("T")

DRAINING = "The gateway is shutting down."
# A larger body is parsed on a thread, because parsing it would stall the other streams.
_SMALL_BODY_BYTES = 32 * 1024
# A parsed body can be many times its size, so the rest of a tenant's large bodies wait as bytes.
_PARSED_BODIES_OF_A_TENANT = 4


class Body(NamedTuple):
    fields: dict[str, Any]
    size: int


class Calls:
    def __init__(self, deployments: Deployments, spans: Spans, counts: RequestCounts) -> None:
        self.deployments, self._spans, self._counts = deployments, spans, counts
        self.bodies, self._parsing = OpenBodies(), TenantTurns(1)
        self._parsed = TenantTurns(_PARSED_BODIES_OF_A_TENANT, free_up_to=_SMALL_BODY_BYTES)
        self.handlers: set[CompletionHandler] = set()
        self.draining = False

    def end_all(self) -> None:
        self.draining = True
        for handler in self.handlers:
            handler.end(unavailable(DRAINING))

    @asynccontextmanager
    async def body_of(self, tenant: str, request: Request) -> AsyncIterator[Body]:
        data = await self.bodies.read(tenant, request, self.deployments.home.connection.max_payload)
        with self.bodies.holding(tenant, len(data)):
            await self.deployments.refresh()
            async with self._parsed.turn(tenant, len(data)):
                yield Body(await self.parse(tenant, len(data), partial(load_body, data)), len(data))

    async def parse(self, tenant: str, size: int, work: Callable[[], T]) -> T:
        if size <= _SMALL_BODY_BYTES:
            return work()
        async with self._parsing.turn(tenant):
            return await anyio.to_thread.run_sync(work)

    def check_can_run(self, tenant: str, deployment: Deployment, call: Call) -> None:
        self.bodies.check_room(tenant, _size_of(call))
        if self.draining or not deployment.connection.connected:
            raise unavailable(DRAINING if self.draining else describe_missing(BROKER))

    def run(self, tenant: str, request: Request, deployment: Deployment, translation: Translation) -> ASGIApp:
        """The response that submits the call's requests and writes their events."""
        self.check_can_run(tenant, deployment, translation.call)
        return partial(self._handle, tenant, traceparent_in(request.headers), deployment, translation)

    async def _handle(
        self,
        tenant: str,
        parent: str | None,
        deployment: Deployment,
        translation: Translation,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        call, began = translation.call, time.monotonic()
        with self._spans.under(parent, tenant, call.id) as traceparent, about_request(tenant, call.id, traceparent):
            handler = CompletionHandler(translation, deployment, tenant, traceparent)
            self.handlers.add(handler)
            try:
                with self.bodies.holding(tenant, _size_of(call)):
                    await handler(scope, receive, send)
            finally:
                self.handlers.remove(handler)
            HTTP_CALLS.labels(handler.status).inc()
            self._counts.add(time.monotonic() - began, None if handler.status == 200 else str(handler.status))
            log.info("%s %d in %.3fs", scope["route"].path, handler.status, time.monotonic() - began)


def _size_of(call: Call) -> int:
    return len(call.shared_json) * len(call.choices)
