"""Reads one request's events and result, or cancels it, from any process."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Literal

import anyio

from ...schemas.events import Done, Error, Event, parse_event
from ...schemas.replay import Presence
from ...schemas.results import Message, Result
from ..broker.connection import Connection
from ..broker.reader import ClientReader
from ..broker.replay import Replay, presence_of
from .bodies import M, instance_of
from .calls import as_client_errors, store
from .errors import EventsExpired, IdReused, UnknownRequest, error_for
from .from_result import events_of

Log = Literal["out", "results"]

_EARLY_LISTENING_S = 2.0
_REPLICA_LAG_S = 5.0
# Another process may be about to submit the request, so an unused id is looked up once more after this.
_LATE_SUBMIT_S = 1.0
# When no stage says, a result this old is taken to be no longer waiting for its terminal event.
_SETTLED_S = 60.0
_closing: set[asyncio.Task[None]] = set()


class Handle:
    """From `Client.submit` or `Client.attach`. Dropping it leaves the request running."""

    def __init__(
        self, connection: Connection, tenant: str, id: str, sha256: str | None, patience_s: float, *, wait: bool = False
    ) -> None:
        self.tenant, self.id, self._wait = tenant, id, wait
        self._connection, self._sha256, self._patience_s = connection, sha256, patience_s
        self._early: dict[Log, ClientReader] = {}
        self._reconnects = connection.reconnects
        self._store_again: Callable[[], Awaitable[None]] | None = None

    def __repr__(self) -> str:
        return f"Handle(tenant={self.tenant!r}, id={self.id!r})"

    async def events(self, after: int = -1) -> AsyncGenerator[Event]:
        """The events whose `seq` is above `after`, once each and in order. The last is a `Done` or an `Error`.

        If they are no longer stored, this raises `EventsExpired`, which has the result.
        """
        had_events, is_quiet = False, self._sha256 is None or "out" in self._early
        async with self._reading("out") as feed:
            async for data in feed:
                if data is None:
                    await self._check_broker_kept_request(had_events=had_events)
                    if is_quiet:
                        await self._check_events_will_come(had_events=had_events)
                    is_quiet = True
                    continue
                event, had_events, is_quiet = parse_event(data), True, False
                if event.seq == 0:
                    self._check_same_body(event)
                if event.seq > after + 1:
                    raise await self._expired(f"event {after + 1} of {self.id} is no longer stored")
                is_last = isinstance(event, Done | Error)
                if event.seq > after:
                    # An event with logprobs can take a megabyte, so none is kept here while the caller is busy.
                    after, unread = event.seq, [event]
                    del event
                    yield unread.pop()
                if is_last:
                    return

    async def result(self, *, timeout: float | None = None, check: bool = True) -> Result:
        """Wait for the outcome. An error is raised as `RequestFailed`, unless `check` is off.

        After `timeout` seconds this raises `TimeoutError`, and the request goes on.
        """
        with anyio.fail_after(timeout):
            result = await with_full_message(self._connection, await self._stored_result())
        if check and result.error:
            raise error_for(result.error, result)
        return result

    async def parse(self, model: type[M], *, timeout: float | None = None) -> M:
        """Wait for the answer, and read it as an instance of `model`."""
        return instance_of(model, await self.result(timeout=timeout))

    async def cancel(self) -> None:
        """Returns once the cancel is stored. A request that has not ended by then ends as `cancelled`."""
        self._store_again = None
        subject = self._connection.subjects.stored("cancels", self.tenant, self.id)
        await store(self._connection, subject, b"", None, self._patience_s)

    async def _events_or_result(self, *, result_will_do: bool) -> AsyncGenerator[Event]:
        """The events. If they had gone before the first was read, they may be rebuilt from the result."""
        try:
            async with aclosing(self.events()) as events:
                async for event in events:
                    result_will_do, unread = False, [event]
                    del event  # As in `events`.
                    yield unread.pop()
        except EventsExpired as error:
            if not (result_will_do and error.result):
                raise
            for event in events_of(error.result):
                yield event

    async def _stored_result(self) -> Result:
        # Results outlive events, so a reused id may have older results. Read all that is stored, and take the newest.
        newest, caught_up = None, "results" in self._early
        is_quiet = caught_up or self._sha256 is None
        async with self._reading("results") as feed:
            while True:
                data = await anext(feed)
                if data is None:
                    caught_up = True
                else:
                    newest = Result.model_validate_json(data)
                if newest and caught_up:
                    if self._sha256 in (None, newest.request_sha256):
                        return newest
                    if first := await self._first_event():
                        self._check_same_body(first)
                elif data is None:
                    await self._check_broker_kept_request(had_events=False)
                if data is None and is_quiet:
                    await self._check_result_will_come(newest)
                is_quiet = data is None

    async def _check_events_will_come(self, *, had_events: bool) -> None:
        if (presence := await self._presence(had_events=had_events)) is None:
            result = await self._result_so_far()
            if not result or time.time() - result.finished_at.timestamp() < _SETTLED_S or await self._first_event():
                return
            if self._sha256 not in (None, result.request_sha256):
                return
        elif presence.is_open or presence.has_terminal_event:
            return
        raise await self._expired(f"the events of {self.id} are no longer stored")

    async def _check_result_will_come(self, anothers: Result | None) -> None:
        """`anothers` is the id's newest result, if that answers another body."""
        if (presence := await self._presence(had_events=False)) is None or presence.is_open:
            return
        if presence.result_id is None:
            raise EventsExpired(f"the result of {self.id} is no longer stored")
        if anothers and anothers.result_id == presence.result_id:
            self._check_same_body(anothers)

    async def _presence(self, *, had_events: bool) -> Presence | None:
        """None if there is no telling. Raises `UnknownRequest` for an id that is unused, unless we wait for it."""
        for pause_s in (0, _LATE_SUBMIT_S):
            await anyio.sleep(pause_s)
            found = await presence_of(self._connection, self.tenant, self.id)
            if found is None or had_events or found.exists:
                return found
            if self._wait or self._connection.reconnects != self._reconnects:
                return None
        raise UnknownRequest(f"the broker has nothing under the id {self.id} of the tenant {self.tenant}")

    async def _expired(self, what: str) -> EventsExpired:
        if (result := await self._result_so_far()) is None:
            return EventsExpired(what)
        self._check_same_body(result)
        return EventsExpired(f"{what}; its result is still stored", await with_full_message(self._connection, result))

    async def _result_so_far(self) -> Result | None:
        """The stored result, without waiting. After the terminal event, None means that it was purged or expired."""
        subject = self._connection.subjects.stored("results", self.tenant, self.id)
        with as_client_errors(self._connection):
            stored = [each.data async for each in Replay(self._connection, "results", subject).read()]
        return Result.model_validate_json(stored[-1]) if stored else None

    async def _check_broker_kept_request(self, *, had_events: bool) -> None:
        """A broker can restart empty, as under `headrace up` without --data-dir. The request would never end."""
        reconnects = self._connection.reconnects
        if reconnects != self._reconnects and await self._first_event() is None:
            if had_events:
                await anyio.sleep(_REPLICA_LAG_S)
                if await self._first_event() is None:
                    raise await self._expired(f"the broker came back without the events of {self.id}")
            elif self._store_again:
                await self._store_again()  # If the first copy is still queued, the request still runs once.
        self._reconnects = reconnects

    async def _first_event(self) -> Event | None:
        subject = self._connection.subjects.stored("out", self.tenant, self.id)
        async with aclosing(Replay(self._connection, "out", subject).read()) as record:
            first = await anext(record, None)
        return parse_event(first.data) if first else None

    def _check_same_body(self, first: Event | Result) -> None:
        if self._sha256 not in (None, first.request_sha256):
            raise IdReused(f"the id {self.id} was used for a request with another body; choose a new id")

    async def _listen_early(self) -> None:
        """Subscribe before a new request is published, so that a reader who comes soon after needs no replay."""
        asyncio.get_running_loop().call_later(_EARLY_LISTENING_S, self._stop_listening_soon)
        with as_client_errors(self._connection):
            for log in ("out", "results"):
                self._early[log] = feed = ClientReader(self._connection, log, self.tenant, self.id, empty=True)
                await feed.open()

    def _stop_listening_soon(self) -> None:
        if self._early:
            task = asyncio.create_task(self._stop_listening())
            _closing.add(task)
            task.add_done_callback(_closing.discard)

    async def _stop_listening(self) -> None:
        while self._early:
            await self._early.popitem()[1].close()

    @asynccontextmanager
    async def _reading(self, log: Log) -> AsyncIterator[AsyncGenerator[bytes | None]]:
        early = self._early.pop(log, None)
        feed = early or ClientReader(self._connection, log, self.tenant, self.id)
        try:
            with as_client_errors(self._connection):
                if not early:
                    await feed.open()
                elif log == "results":
                    await self._stop_listening()
                async with aclosing(feed.read()) as messages:
                    yield messages
        finally:
            await feed.close()


async def with_full_message(connection: Connection, result: Result) -> Result:
    """The result with its message filled in, if the message was so large that it was stored in parts."""
    if not result.message_parts:
        return result
    subject = connection.subjects.stored("parts", result.tenant, result.id)
    with as_client_errors(connection):
        record = Replay(connection, "parts", subject, after=min(result.message_parts) - 1).read()
        pieces = {stored.seq: stored.data async for stored in record if stored.seq in result.message_parts}
    if len(pieces) < len(result.message_parts):
        raise EventsExpired(f"the message of {result.id} is no longer stored")
    message = Message.model_validate_json(b"".join(pieces[seq] for seq in result.message_parts))
    return result.model_copy(update={"message": message, "message_parts": None})
