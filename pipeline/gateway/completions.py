"""Serves one completion call: submits a request for each choice, writes their events, and cancels abandoned ones.

The caller's disconnect, a missing stage, a failed choice and shutdown race to end a call. The first `end` decides the
status, and the response is finished once, after every task of the call has stopped.
"""

import asyncio
import logging
from contextlib import aclosing

import anyio
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ...schemas.events import Done, Error, Event
from ..api.openai.errors import CLIENT_CLOSED, HttpError, hung_up, internal, unavailable
from ..api.translation import Translation
from ..client import EventsExpired, Handle, HeadraceError, IdReused, NoCluster, RequestFailed
from ..workers.turns import TenantTurns
from .bodies import send_in_pieces
from .deployments import Deployment
from .discovery import BROKER, describe_missing
from .kept_logprobs import Keep

log = logging.getLogger(__name__)

_TICK_S = 1.0
_KEEP_ALIVE_S = 10.0
_MISSING_BEFORE_ACCEPTED_S = 5.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class CompletionHandler:
    def __init__(
        self,
        translation: Translation,
        deployment: Deployment,
        tenant: str,
        traceparent: str | None,
        submitting: TenantTurns,
        keep: Keep,
    ) -> None:
        self._submitting, self._keep = submitting, keep
        self._translation, self._call, self._deployment = translation, translation.call, deployment
        self._client, self._traceparent = deployment.client(tenant), traceparent
        self._scope = anyio.CancelScope()
        self._first_events: dict[int, Event] = {}
        self._accepted = anyio.Event()
        self._unfinished, self._running = len(self._call.choices), set[int]()
        self._quiet_ticks = 0
        self._streaming = False
        self._writing = asyncio.Lock()  # It serves in order, and an SSE id promises that all before it was written.
        self._error: HttpError | None = None
        self._choice_failed = False
        self.status = 200
        """How the call ended. A stream that fails after its headers counts as that failure's status."""

    def end(self, error: HttpError) -> None:
        if not self._scope.cancel_called:
            self._error, self.status = error, error.status
            self._scope.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            with self._scope:
                async with anyio.create_task_group() as self._tasks:
                    self._tasks.start_soon(self._watch_disconnect, receive)
                    self._tasks.start_soon(self._keepalive)
                    await self._follow(0)
        except Exception:
            log.exception("the call ended with an internal error")
            self._error, self.status = internal(), 500
        async with anyio.create_task_group() as tasks:
            if not self._call.is_stored and (self._choice_failed or not self._call.keyed):
                for choice in self._running:
                    tasks.start_soon(self._cancel, choice)
            if self.status != CLIENT_CLOSED:
                await self._finish_response(scope, receive, send)

    async def _follow(self, choice: int) -> None:
        call = self._call
        try:
            handle = await self._open(choice)
            async with aclosing(handle._events_or_result(result_will_do=not (call.seen or call.logprobs))) as events:
                async for event in events:
                    self._quiet_ticks = 0
                    if isinstance(event, Done | Error):
                        self._running.remove(choice)
                    if isinstance(event, Error):
                        self._fail(event)
                        return
                    if not event.seq:
                        await self._on_accepted(choice, event)
                        continue
                    data = self._encoder.take(choice, event)
                    del event  # With logprobs it is ten times as large as its data, and the next steps may wait long.
                    await self._write(data)
                    if choice in self._running:
                        await self._keep(self._encoder.kept_bytes)
        except HttpError as error:
            self.end(error)
            return
        except HeadraceError as error:
            if isinstance(error, RequestFailed):
                self._running.remove(choice)  # The request was never stored.
            self.end(http_error(error))
            return
        self._unfinished -= 1
        if not self._unfinished:
            self._scope.cancel()

    async def _open(self, choice: int) -> Handle:
        call, id = self._call, self._call.request_id(choice)
        if call.is_stored:
            self._running.add(choice)
            await self._begin_response()
            return self._client.attach(id)
        if call.seen and not await self._has_events(id):
            raise EventsExpired  # Submitting again would append another answer to what the caller has.
        body = call.request_body(choice)
        async with self._submitting.turn(self._client.tenant, len(body)):
            self._running.add(choice)
            return await self._client.submit(body, id=id, traceparent=self._traceparent, fresh=not call.keyed)

    async def _begin_response(self) -> None:
        self._encoder = self._translation.encoder(await self._deployment.served_model())
        opening = self._encoder.start()
        if self._call.stream:
            self._streaming = True
            headers = [*STREAM_HEADERS, (b"x-request-id", self._call.id.encode())]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": opening, "more_body": True})

    async def _on_accepted(self, choice: int, first: Event) -> None:
        """No header goes out until every choice is accepted, so that any refusal can still be the status."""
        if choice == 0:
            # The other choices wait for the first, so that a bad body or a reused key starts nothing more.
            for other in self._call.choices[1:]:
                self._tasks.start_soon(self._follow, other)
        self._first_events[choice] = first
        if len(self._first_events) < len(self._call.choices):
            await self._accepted.wait()
            return
        if not self._call.is_stored:
            await self._begin_response()  # A stage has accepted the requests, so the record names the model by now.
        for each in self._call.choices:  # In order, because the openai package builds its list as choices appear.
            await self._write(self._encoder.take(each, self._first_events[each]))
        self._accepted.set()

    async def _write(self, data: bytes) -> None:
        if data:
            async with self._writing:
                await self._send({"type": "http.response.body", "body": data, "more_body": True})

    def _fail(self, event: Error) -> None:
        error, self._choice_failed = HttpError.of(event), True
        if self._call.keyed and error.retryable:
            # The error is stored under the key, so repeating the call would only read it again.
            message = f"{error} A retry needs a new `Idempotency-Key`."
            error = HttpError(error.status, error.code, message, error.param, stage=error.stage)
        self.end(error)

    async def _finish_response(self, scope: Scope, receive: Receive, send: Send) -> None:
        error, headers = self._error and self._translation.reword(self._error), {"x-request-id": self._call.id}
        if self._streaming:
            ending = self._encoder.fail(error) if error else self._encoder.finish()
            await send({"type": "http.response.body", "body": ending})
        elif error:
            await JSONResponse(error.body, error.status, headers | error.headers)(scope, receive, send)
        else:
            await send_in_pieces(Response(self._encoder.finish(), 200, headers, "application/json"), send)

    async def _watch_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.end(hung_up())

    async def _keepalive(self) -> None:
        """Keep a quiet stream alive, and fail a call that waits too long for a missing stage or broker."""
        missing_since = None
        while True:
            await anyio.sleep(_TICK_S)
            self._quiet_ticks += 1
            missing = await self._missing_dependency() if self._quiet_ticks > 1 else None
            missing_since = (missing_since or anyio.current_time()) if missing else None
            is_under_way = self._accepted.is_set() or self._call.is_stored
            limit_s = self._deployment.stage_wait_s if is_under_way else _MISSING_BEFORE_ACCEPTED_S
            if missing and missing_since and anyio.current_time() - missing_since >= limit_s:
                self.end(unavailable(describe_missing(missing)))
                return
            if self._streaming and self._quiet_ticks and self._quiet_ticks % round(_KEEP_ALIVE_S / _TICK_S) == 0:
                comment = f": {describe_missing(missing) if missing else 'keep-alive'}\n\n"
                await self._send({"type": "http.response.body", "body": comment.encode(), "more_body": True})

    async def _missing_dependency(self) -> str | None:
        awaited = [BROKER, "decode", "detokenize"]
        if not self._accepted.is_set():
            awaited = [BROKER, "admission", *(["compile"] if self._call.constrained else [])]
        missing = await self._deployment.registry.missing(max_age_s=2 * _TICK_S)
        return next((part for part in missing if part in awaited), None)

    async def _has_events(self, id: str) -> bool:
        out = self._deployment.streams.out
        return await out.last(out.subject(self._client.tenant, id)) is not None

    async def _cancel(self, choice: int) -> None:
        try:
            await self._client.attach(self._call.request_id(choice)).cancel()
        except HeadraceError as error:
            log.warning("could not cancel the request, so it keeps running: %s", error)


def http_error(error: HeadraceError) -> HttpError:
    match error:
        case RequestFailed():
            return HttpError.of(error.failure)
        case IdReused():
            message = "This `Idempotency-Key` was used for a call with another body. Choose a new key."
            return HttpError(422, "idempotency_key_reused", message, "Idempotency-Key")
        case EventsExpired():
            message = "The call's events are not stored, or no longer. Send it anew, with a new `Idempotency-Key`."
            return HttpError(410, "events_expired", message)
    log.error("%s", error)  # The text may name the broker's address, so the caller does not get it.
    return unavailable(describe_missing(BROKER)) if isinstance(error, NoCluster) else internal()
