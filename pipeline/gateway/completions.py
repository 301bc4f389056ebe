"""One call from start to end: submit its requests, pass their events on, and cancel what nobody waits for."""

import asyncio
import logging
import time
from contextlib import aclosing

import anyio
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ...schemas.events import Done, Error, Event
from ..api.openai.encoder import Chunks, Whole, error_chunk
from ..api.openai.errors import HUNG_UP, HttpError, hung_up, internal, unavailable
from ..api.openai.parser import Call
from ..broker.layout import Streams
from ..client import Client, EventsExpired, HeadraceError, IdReused, NoCluster, RequestFailed
from .registry import BROKER, WorkerRegistry, absence

log = logging.getLogger(__name__)

_TICK_S = 1.0
_KEEP_ALIVE_S = 10.0
_PATIENCE_UNTIL_ACCEPTED_S = 5.0
# Long enough for a restarted decode worker to load its weights and resume the request.
_PATIENCE_ONCE_ACCEPTED_S = 300.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Relay:
    def __init__(
        self, call: Call, client: Client, streams: Streams, roll: WorkerRegistry, model: str, traceparent: str | None
    ) -> None:
        self._call, self._client, self._streams, self._roll = call, client, streams, roll
        self._traceparent = traceparent
        self._reply = (Chunks if call.stream else Whole)(call, model, int(time.time()))
        self._relaying = anyio.CancelScope()
        self._first_events: dict[int, Event] = {}
        self._accepted = anyio.Event()
        self._unfinished, self._running = len(call.choices), set[int]()
        self._quiet_ticks = 0
        self._streaming = False
        self._writing = asyncio.Lock()  # An event's id promises that all earlier ones were written.
        self._error: HttpError | None = None
        self._doomed = False
        self.status = 200
        """How the call ended. A stream that fails after its headers counts as that failure's status."""

    def end(self, error: HttpError) -> None:
        if not self._relaying.cancel_called:
            self._error, self.status = error, error.status
            self._relaying.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            with self._relaying:
                async with anyio.create_task_group() as self._tasks:
                    self._tasks.start_soon(self._notice_hang_up, receive)
                    self._tasks.start_soon(self._mind_the_silence)
                    await self._follow(0)
        except Exception:
            log.exception("ended by a fault of ours")
            self._error, self.status = internal(), 500
        async with anyio.create_task_group() as tasks:
            if self._doomed or not self._call.keyed:
                for choice in self._running:
                    tasks.start_soon(self._cancel, choice)
            if self.status != HUNG_UP:
                await self._conclude(scope, receive, send)

    async def _follow(self, choice: int) -> None:
        call, id = self._call, self._call.request_id(choice)
        try:
            if call.seen and not await self._is_stored(id):
                raise EventsExpired  # Submitting would splice another answer onto the part that the caller has.
            self._running.add(choice)
            body, fresh = call.request_body(choice), not call.keyed
            handle = await self._client.submit(body, id=id, traceparent=self._traceparent, fresh=fresh)
            async with aclosing(handle.events()) as events:
                async for event in events:
                    self._quiet_ticks = 0
                    if isinstance(event, Done | Error):
                        self._running.remove(choice)
                    if isinstance(event, Error):
                        self._fail(event)
                        return
                    await (self._pass_on if event.seq else self._open_with_the_others)(choice, event)
        except HeadraceError as error:
            if isinstance(error, RequestFailed):
                self._running.remove(choice)  # It was never stored.
            self.end(_explain(error))
            return
        self._unfinished -= 1
        if not self._unfinished:
            self._relaying.cancel()

    async def _open_with_the_others(self, choice: int, first: Event) -> None:
        """No header goes out until every choice is accepted, so that any refusal can still be the status."""
        if choice == 0:
            # Only now: a bad body is refused once, and a reused key starts nothing.
            for other in self._call.choices[1:]:
                self._tasks.start_soon(self._follow, other)
        self._first_events[choice] = first
        if len(self._first_events) < len(self._call.choices):
            await self._accepted.wait()
            return
        if self._call.stream:
            self._streaming = True
            headers = [*_STREAM_HEADERS, (b"x-request-id", self._call.id.encode())]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        for each in self._call.choices:  # In order, because the openai package builds its list as choices appear.
            await self._pass_on(each, self._first_events[each])
        self._accepted.set()

    async def _pass_on(self, choice: int, event: Event) -> None:
        async with self._writing:
            if data := self._reply.take(choice, event):
                await self._send({"type": "http.response.body", "body": data, "more_body": True})

    def _fail(self, event: Error) -> None:
        error, self._doomed = HttpError.of(event), True
        if self._call.keyed and error.retryable:
            # This ending is stored under the key, so the same call would only read it again.
            message = f"{error} A retry needs a new `Idempotency-Key`."
            error = HttpError(error.status, error.code, message, error.param, stage=error.stage)
        self.end(error)

    async def _conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        error, headers = self._error, {"x-request-id": self._call.id}
        if self._streaming:
            await send({"type": "http.response.body", "body": error_chunk(error) if error else self._reply.finish()})
        elif error:
            await JSONResponse(error.body, error.status, headers | error.headers)(scope, receive, send)
        else:
            await Response(self._reply.finish(), 200, headers, "application/json")(scope, receive, send)

    async def _notice_hang_up(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.end(hung_up())

    async def _mind_the_silence(self) -> None:
        """Keep a quiet stream alive, and give up on a call that waits for something which is not there."""
        missing_since = None
        while True:
            await anyio.sleep(_TICK_S)
            self._quiet_ticks += 1
            missing = await self._awaited_but_missing() if self._quiet_ticks > 1 else None
            missing_since = (missing_since or anyio.current_time()) if missing else None
            patience_s = _PATIENCE_ONCE_ACCEPTED_S if self._accepted.is_set() else _PATIENCE_UNTIL_ACCEPTED_S
            if missing and missing_since and anyio.current_time() - missing_since >= patience_s:
                self.end(unavailable(absence(missing)))
                return
            if self._streaming and self._quiet_ticks and self._quiet_ticks % round(_KEEP_ALIVE_S / _TICK_S) == 0:
                comment = f": {absence(missing) if missing else 'keep-alive'}\n\n"
                await self._send({"type": "http.response.body", "body": comment.encode(), "more_body": True})

    async def _awaited_but_missing(self) -> str | None:
        awaited = [BROKER, "decode", "detokenize"]
        if not self._accepted.is_set():
            awaited = [BROKER, "admission", *(["compile"] if self._call.constrained else [])]
        return next((part for part in await self._roll.missing(max_age_s=2 * _TICK_S) if part in awaited), None)

    async def _is_stored(self, id: str) -> bool:
        subject = self._streams.connection.subjects.stored("out", self._client.tenant, id)
        return await self._streams.out.last(subject) is not None

    async def _cancel(self, choice: int) -> None:
        try:
            await self._client.attach(self._call.request_id(choice)).cancel()
        except HeadraceError as error:
            log.warning("could not cancel, so the request runs on: %s", error)


def _explain(error: HeadraceError) -> HttpError:
    match error:
        case RequestFailed():
            return HttpError.of(error.failure)
        case IdReused():
            message = "This `Idempotency-Key` was used for a call with another body. Choose a new key."
            return HttpError(422, "idempotency_key_reused", message, "Idempotency-Key")
        case EventsExpired():
            message = "The call's events are not stored, or no longer. Send it anew, with a new `Idempotency-Key`."
            return HttpError(410, "events_expired", message)
    log.error("%s", error)  # It may name the broker's address.
    return unavailable(absence(BROKER)) if isinstance(error, NoCluster) else internal()
