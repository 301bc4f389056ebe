"""Reading a stream with no right but that of creating a consumer filtered to one's own subjects.

`CONSUMER.CREATE.<stream>.<name>.<filter>` is the one JetStream call whose subject lets a permission tell tenants apart.
So a consumer here pushes one page to our inbox, stops because nothing is acknowledged, and lapses once we stop
listening: no pull, ack, info or delete is needed.
"""

import random
import secrets
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from ...schemas.subjects import StreamKind
from .connection import ApiError, Connection, Msg, Unavailable, status_of
from .stream import Stored, place_of
from .wakeup import RingBuffer

_NANOSECONDS = 10**9
_FIRST_PAGE = 32
_LARGEST_PAGE = 2048
_PAGE_BYTES = 8 * 2**20
_HEARTBEAT_S = 2
_SILENCE_S = 2.5 * _HEARTBEAT_S
_TICK_S = 0.5
_RETRY_S = 0.25
_CREATIONS_AT_ONCE = 16
_TOO_MANY_CONSUMERS = 10026

# After a reconnect every reader wants a consumer at the same moment.
_creating: WeakKeyDictionary[Connection, anyio.Semaphore] = WeakKeyDictionary()


class Denied(Exception):
    """The broker's permissions forbid the subject."""


class Closed(Exception):
    """The connection has ended for good."""


def raise_if_hopeless(connection: Connection, subject: str) -> None:
    """After a request on `subject` got no answer: tell a refusal, which is silent, from an outage."""
    if connection.closed.is_set():
        raise Closed
    complaint = str(connection.last_error).lower()
    if "permissions violation" in complaint:
        if f'"{subject}"'.lower() in complaint:
            raise Denied(f"publish to {subject}")
        if f'"{connection.auth.inbox_prefix}.'.lower() in complaint:
            raise Denied(f"subscribe to the inbox prefix {connection.auth.inbox_prefix}")


class Replay:
    """What a stream holds on a subject, which may have wildcards: in order, once each, and through any outage."""

    def __init__(self, connection: Connection, kind: StreamKind, subject: str, *, after: int | None = 0) -> None:
        self.after = after
        """The stream's sequence of the last message read. None begins with the next one to be stored."""
        self._connection, self._stream, self._subject = connection, connection.subjects.stream(kind), subject
        self._page_size = _FIRST_PAGE
        self._caught_up = False

    async def read(self, *, follow: bool = False) -> AsyncGenerator[Stored]:
        """Up to the present, or with `follow` for ever."""
        self._caught_up = False
        while follow or not self._caught_up:
            try:
                async with aclosing(self._page(follow)) as page:
                    async for stored in page:
                        yield stored
            except Unavailable:
                await anyio.sleep(_RETRY_S)

    async def _page(self, follow: bool) -> AsyncGenerator[Stored]:
        connection, size = self._connection, self._page_size
        if connection.closed.is_set():
            raise Closed
        inbox, mailbox, reconnects, largest = connection.new_inbox(), RingBuffer(2 * size), connection.reconnects, 1
        async with connection.listen(inbox, mailbox.put):
            created = await self._create(inbox, size)
            if self.after is None:
                self.after = created["delivered"]["stream_seq"]
            # Delivery may have begun before the answer was written.
            backlog = created["num_pending"] + created["delivered"]["consumer_seq"]
            for position in range(1, 1 + (size if follow else min(size, backlog))):
                message = await self._delivery(mailbox, position, reconnects, follow)
                self.after, largest = message.metadata.sequence.stream, max(largest, len(message.data))
                yield Stored(self.after, message.subject, message.data)
        self._caught_up = backlog <= size
        self._page_size = min(8 * size, _PAGE_BYTES // largest or 1, _LARGEST_PAGE)

    async def _delivery(self, mailbox: RingBuffer, position: int, reconnects: int, follow: bool) -> Msg:
        heard_at = anyio.current_time()
        while True:
            while mailbox.messages:
                message, heard_at = mailbox.messages.popleft(), anyio.current_time()
                if not status_of(message):
                    if message.metadata.sequence.consumer == position:
                        return message
                    raise Unavailable("a delivery was lost")
                # Outside `follow`, an idle consumer means that what it counted has since been deleted.
                if not follow or (message.headers or {}).get("Nats-Last-Consumer") != str(position - 1):
                    raise Unavailable("a delivery will not come")
            if self._connection.closed.is_set():
                raise Closed
            if self._connection.reconnects != reconnects or anyio.current_time() - heard_at > _SILENCE_S:
                self._page_size = _FIRST_PAGE  # It may be our own page that was too much for the connection.
                raise Unavailable("the consumer is gone")
            await mailbox.wait(_TICK_S)

    async def _create(self, inbox: str, page_size: int) -> dict[str, Any]:
        name = secrets.token_hex(12)
        start = {"deliver_policy": "by_start_sequence", "opt_start_seq": self.after + 1} if self.after else {}
        config = start | {
            "name": name,
            "filter_subject": self._subject,
            "deliver_subject": inbox,
            "ack_policy": "explicit",
            "ack_wait": 24 * 3600 * _NANOSECONDS,
            "max_ack_pending": page_size,
            "idle_heartbeat": _HEARTBEAT_S * _NANOSECONDS,
            "inactive_threshold": _NANOSECONDS,
            "mem_storage": True,
            "num_replicas": 1,
        }
        if self.after is None:
            config["deliver_policy"] = "new"
        path = f"CONSUMER.CREATE.{self._stream}.{name}.{self._subject}"
        async with _creating.setdefault(self._connection, anyio.Semaphore(_CREATIONS_AT_ONCE)):
            try:
                return await self._connection.api(path, {"stream_name": self._stream, "config": config})
            except Unavailable:
                raise_if_hopeless(self._connection, f"$JS.API.{path}")
                raise
            except ApiError as error:
                if error.code == _TOO_MANY_CONSUMERS:
                    raise Unavailable("the stream's consumers must lapse first") from None
                raise


class Feed:
    """One request's log, in order and once each.

    It is heard on the live subject, which costs the broker nothing to set up, and read back only where that may have
    missed something: before we listened, at a gap, after a reconnect, and after a quiet spell.
    """

    _MAX_HEARD = 1024
    _FIRST_QUIET_S = 4.0
    _LONGEST_QUIET_S = 60.0

    def __init__(self, connection: Connection, kind: StreamKind, tenant: str, id: str, *, empty: bool = False) -> None:
        """`empty` says that nothing will have been stored before `open` returns."""
        self._connection = connection
        self._live, self._stored = (
            connection.subjects.of(kind, tenant, id),
            connection.subjects.of("log", kind, tenant, id),
        )
        self._replay = Replay(connection, kind, self._stored)
        self._mailbox = RingBuffer(self._MAX_HEARD)
        self._subscription = AsyncExitStack()
        self._behind = not empty
        self._reconnects = connection.reconnects

    async def open(self) -> None:
        if self._connection.closed.is_set():
            raise Closed
        await self._subscription.enter_async_context(self._connection.listen(self._live, self._mailbox.put))

    async def close(self) -> None:
        await self._subscription.aclose()

    async def read(self) -> AsyncGenerator[bytes | None]:
        """The messages, for ever. None follows each reading of the record: all that was stored has been given."""
        connection, replay, heard = self._connection, self._replay, self._mailbox.messages
        quiet_s, quiet_since = self._FIRST_QUIET_S * random.uniform(0.75, 1.25), anyio.current_time()
        while True:
            if self._behind:
                self._behind, self._reconnects = False, connection.reconnects
                async with aclosing(replay.read()) as record:
                    async for stored in record:
                        yield stored.data
                yield None
                quiet_since = anyio.current_time()
            elif heard:
                message = heard.popleft()
                (seq, previous), cursor = place_of(message), replay.after or 0
                if seq > cursor:
                    self._behind = previous != cursor
                    if not self._behind:
                        replay.after, quiet_since = seq, anyio.current_time()
                        yield message.data
            elif connection.reconnects != self._reconnects or connection.closed.is_set():
                self._behind = True
            elif anyio.current_time() - quiet_since > quiet_s:
                self._behind, quiet_s = True, min(2 * quiet_s, self._LONGEST_QUIET_S)
            else:
                await self._mailbox.wait(_TICK_S)
