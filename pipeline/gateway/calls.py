"""What the routes that take a JSON body share: reading it in bounded memory, and running a request for it."""

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import anyio
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ...schemas.request import load_body
from ..api.openai.errors import unavailable
from ..api.translation import Translation
from ..observability.logging import about_request
from ..observability.metrics import HTTP_CALLS
from ..observability.tracing import Spans, traceparent_in
from ..workers.allocator import releasing_memory
from ..workers.service_discovery import RequestCounts
from ..workers.turns import TenantTurns
from .bodies import CHOICE_BYTES, CHOICE_WITH_LOGPROBS_BYTES, OpenBodies, bytes_held
from .completions import CompletionHandler
from .deployments import Deployment, Deployments
from .discovery import BROKER, describe_missing
from .kept_logprobs import KeptLogprobs

log = logging.getLogger(__name__)
T = TypeVar("T")

DRAINING = "The gateway is shutting down."
# A larger body is parsed on a thread, because parsing it would stall the other streams.
_SMALL_BODY_BYTES = 32 * 1024
# A parsed body can be many times its size, so the rest of a tenant's large bodies wait as bytes.
_PARSED_BODIES_OF_A_TENANT = 4
# A body is copied several times on its way to the broker, and other tenants' messages wait behind it.
_SUBMITTED_BODIES_OF_A_TENANT = 4
# A small call can name a stored record of any size, so few of a tenant's calls read such records at a time.
_READS_OF_A_TENANT = 8


class Body(NamedTuple):
    fields: dict[str, Any]
    size: int


class Deferred(NamedTuple):
    """A reply that may wait for long. It is made once its handler has given up its turns and its parsed records."""

    make: Callable[[], Awaitable[ASGIApp]]


class Calls:
    def __init__(self, deployments: Deployments, spans: Spans, counts: RequestCounts) -> None:
        self.deployments, self._spans, self._counts = deployments, spans, counts
        self.bodies, self._parsing = OpenBodies(), TenantTurns(1)
        self._parsed = TenantTurns(_PARSED_BODIES_OF_A_TENANT, free_up_to=_SMALL_BODY_BYTES)
        self._submitting = TenantTurns(_SUBMITTED_BODIES_OF_A_TENANT, free_up_to=_SMALL_BODY_BYTES)
        self.reading = TenantTurns(_READS_OF_A_TENANT)
        self.logprobs = KeptLogprobs()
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
                yield Body(await self.parse(tenant, len(data), lambda: load_body(bytes(data))), len(data))

    async def parse(self, tenant: str, size: int, work: Callable[[], T]) -> T:
        if size <= _SMALL_BODY_BYTES:
            return work()
        async with self._parsing.turn(tenant):
            return await anyio.to_thread.run_sync(releasing_memory, work, size)

    def check_can_run(self, tenant: str, deployment: Deployment, translation: Translation) -> int:
        """Returns how many bytes the call will hold."""
        self.bodies.check_room(tenant, size := _size_of(translation))
        if self.draining or not deployment.connection.connected:
            raise unavailable(DRAINING if self.draining else describe_missing(BROKER))
        return size

    def run(self, tenant: str, request: Request, deployment: Deployment, translation: Translation) -> ASGIApp:
        """The response that submits the call's requests and writes their events."""
        size = self.check_can_run(tenant, deployment, translation)
        return partial(self._handle, tenant, traceparent_in(request.headers), deployment, translation, size)

    async def _handle(
        self,
        tenant: str,
        parent: str | None,
        deployment: Deployment,
        translation: Translation,
        size: int,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        call, began = translation.call, time.monotonic()
        with (
            self.bodies.holding(tenant, size),
            self.logprobs.for_call(tenant) as keep,
            self._spans.under(parent, tenant, call.id) as traceparent,
            about_request(tenant, call.id, traceparent),
        ):
            handler = CompletionHandler(translation, deployment, tenant, traceparent, self._submitting, keep)
            self.handlers.add(handler)
            try:
                await handler(scope, receive, send)
            finally:
                self.handlers.remove(handler)
            HTTP_CALLS.labels(handler.status).inc()
            self._counts.add(time.monotonic() - began, None if handler.status == 200 else str(handler.status))
            log.info("%s %d in %.3fs", scope["route"].path, handler.status, time.monotonic() - began)


def _size_of(translation: Translation) -> int:
    call = translation.call
    each = CHOICE_WITH_LOGPROBS_BYTES if call.logprobs else CHOICE_BYTES
    return bytes_held(translation) + each * len(call.choices)
