"""Reads one request's events and result, or cancels it, from any process."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Literal

import anyio

from ...schemas.events import Done, Error, Event, parse_event
from ...schemas.results import Message, Result
from ..broker.connection import Connection
from ..broker.reader import ClientReader
from ..broker.replay import Replay
from .bodies import M, instance_of
from .calls import as_client_errors, store
from .errors import EventsExpired, IdReused, error_for

Log = Literal["out", "results"]

_EARLY_LISTENING_S = 2.0
_REPLICA_LAG_S = 5.0
_closing: set[asyncio.Task[None]] = set()


class Handle:
    """From `Client.submit` or `Client.attach`. Dropping it leaves the request running."""

    def __init__(self, connection: Connection, tenant: str, id: str, sha256: str | None, patience_s: float) -> None:
        self.tenant, self.id = tenant, id
        self._connection, self._sha256, self._patience_s = connection, sha256, patience_s
        self._early: dict[Log, ClientReader] = {}
        self._reconnects = connection.reconnects
        self._store_again: Callable[[], Awaitable[None]] | None = None

    def __repr__(self) -> str:
        return f"Handle(tenant={self.tenant!r}, id={self.id!r})"

    async def events(self, after: int = -1) -> AsyncGenerator[Event]:
        """The events whose `seq` is above `after`, once each and in order. The last is a `Done` or an `Error`."""
        event = None
        async with self._reading("out") as feed:
            async for data in feed:
                if data is None:
                    await self._check_broker_kept_request(had_events=event is not None)
                    continue
                event = parse_event(data)
                if event.seq == 0:
                    self._check_same_body(event)
                if event.seq > after + 1:
                    raise EventsExpired(f"event {after + 1} of {self.id} is no longer stored; its result may still be")
                if event.seq > after:
                    after = event.seq
                    yield event
                if isinstance(event, Done | Error):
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

    async def _stored_result(self) -> Result:
        # Results outlive events, so a reused id may have older results. Read all that is stored, and take the newest.
        newest, caught_up = None, "results" in self._early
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
                    raise EventsExpired(f"the broker came back without the events of {self.id}; send it again")
            elif self._store_again:
                await self._store_again()  # If the first copy is still queued, the request still runs once.
        self._reconnects = reconnects

    async def _first_event(self) -> Event | None:
        subject = self._connection.subjects.stored("out", self.tenant, self.id)
        async with aclosing(Replay(self._connection, "out", subject).read()) as record:
            first = await anext(record, None)
        return parse_event(first.data) if first else None

    def _check_same_body(self, first: Event) -> None:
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
