"""Reads a stream for a client: through a consumer if it may create one, and otherwise by asking a stage for pages.

`CONSUMER.CREATE.<stream>.<name>.<filter>` is the only JetStream call whose subject lets a permission tell tenants
apart. So each consumer here pushes one page to our inbox, stops because nothing is acked, and is deleted by the broker
once we unsubscribe. No pull, ack, info or delete call is needed, and no stage.

Invariant: `Replay.after` moves only on the consumer's next delivery, so a new consumer repeats and skips nothing.
"""

import json
import secrets
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import anyio

from ...schemas.replay import Page, Presence, ReplayQuestion
from ...schemas.subjects import StreamKind
from .connection import ApiError, Connection, Forbidden, Msg, Unavailable, status_of
from .ephemeral import creation_of, start_after
from .stream import NO_MESSAGE, Stored, Stream
from .wakeup import RingBuffer

_NANOSECONDS = 10**9
_FIRST_PAGE = 32
_LARGEST_PAGE = 2048
_PAGE_BYTES = 8 * 2**20
_HEARTBEAT_S = 2
_SILENCE_S = 2.5 * _HEARTBEAT_S
POLL_S = 0.5
_RETRY_S = 0.25
_CREATIONS_AT_ONCE = 16
_TOO_MANY_CONSUMERS = 10026
_PRESENCE_S = 1.0
_FOLLOW_PAUSE_S = 0.05

# Limits concurrent creations, because after a reconnect every reader needs a new consumer at the same moment.
_creating: WeakKeyDictionary[Connection, anyio.Semaphore] = WeakKeyDictionary()
# The broker logs each refusal, so a connection remembers which of the ways it lacks the right to.
_may_not_create: WeakSet[Connection] = WeakSet()
_may_not_ask: WeakSet[Connection] = WeakSet()
_may_not_get: WeakSet[Connection] = WeakSet()


class Denied(Exception):
    """The broker's permissions forbid the subject."""


class Closed(Exception):
    """The connection is closed and will not reconnect."""


def raise_if_hopeless(connection: Connection, subject: str) -> None:
    """After a request on `subject` got no answer, raise if retrying cannot help. A denied inbox only times out."""
    if connection.closed.is_set():
        raise Closed
    complaint = str(connection.last_error).lower()
    if "permissions violation" in complaint:
        if f'"{subject}"'.lower() in complaint:
            raise Denied(f"publish to {subject}")
        if f'"{connection.auth.inbox_prefix}.'.lower() in complaint:
            raise Denied(f"subscribe to the inbox prefix {connection.auth.inbox_prefix}")


async def presence_of(connection: Connection, tenant: str, id: str) -> Presence | None:
    """What the broker has of a request, or None if no stage says."""
    if connection in _may_not_ask:
        return None
    subject, question = connection.subjects.control("replay", tenant), ReplayQuestion(id=id).encode()
    try:
        answer = await connection.request(subject, question, timeout=_PRESENCE_S)
    except Unavailable as error:
        if isinstance(error, Forbidden):
            _may_not_ask.add(connection)
        return None
    return Presence.model_validate_json(answer.data) if answer.data else None


class Replay:
    """Reads a subject, which may have wildcards, from a stream: each message once and in order, across outages."""

    def __init__(self, connection: Connection, kind: StreamKind, subject: str, *, after: int | None = 0) -> None:
        self.after = after
        """The stream's sequence of the last message read. None starts at the next message to be stored."""
        self._connection, self._stream, self._subject = connection, Stream(connection, kind), subject
        self._page_size = _FIRST_PAGE
        self._caught_up, self._asks = False, connection in _may_not_create

    async def read(self, *, follow: bool = False) -> AsyncGenerator[Stored]:
        """Yield what is stored now. With `follow`, go on to yield new messages for ever."""
        self._caught_up = False
        while follow or not self._caught_up:
            try:
                async with aclosing(self._ask_a_stage(follow) if self._asks else self._page(follow)) as page:
                    async for stored in page:
                        yield stored
            except Unavailable:
                await anyio.sleep(_RETRY_S)
            except Denied:
                if self._asks:
                    raise
                self._asks = True

    async def is_up_to_date(self) -> bool:
        """Whether one call shows that nothing is left to read. A replay's consumer is never freed by 2.9.10."""
        if self._asks or self._connection in _may_not_get:
            return False
        try:
            last = await self._connection.api(f"STREAM.MSG.GET.{self._stream.name}", {"last_by_subj": self._subject})
        except ApiError as error:
            return error.code == NO_MESSAGE
        except Unavailable as error:
            if isinstance(error, Forbidden):
                _may_not_get.add(self._connection)
            return False
        return bool(last["message"]["seq"] <= (self.after or 0))

    async def _ask_a_stage(self, follow: bool) -> AsyncGenerator[Stored]:
        connection, kind, (*_, tenant, id) = self._connection, self._stream.kind, self._subject.split(".")
        subject, news = connection.subjects.control("replay", tenant), RingBuffer[Msg](1)
        async with AsyncExitStack() as listening:
            if follow:
                live = connection.subjects.live(kind, tenant, id)
                await listening.enter_async_context(connection.listen(live, news.put))
            while follow or not self._caught_up:
                news.messages.clear()
                question = json.dumps({"id": id, "stream": kind, "after": self.after}).encode()
                try:
                    answer = await connection.request(subject, question)
                except Forbidden:
                    raise Denied(f"publish to {subject}") from None
                except Unavailable:
                    raise_if_hopeless(connection, subject)
                    raise
                if not answer.data:
                    raise Unavailable("the stage is busy")
                _may_not_create.add(connection)
                page = Page.decode(answer.data)
                for seq, each, data in page.entries:
                    self.after = seq
                    yield Stored(seq, self._stream.subject(tenant, each), data)
                self.after, self._caught_up = page.after, not page.entries
                if follow and self._caught_up:
                    if not news.messages:
                        await news.wait(_SILENCE_S)
                    await anyio.sleep(_FOLLOW_PAUSE_S)

    async def _page(self, follow: bool) -> AsyncGenerator[Stored]:
        connection, size = self._connection, self._page_size
        if connection.closed.is_set():
            raise Closed
        inbox, buffer = connection.new_inbox(), RingBuffer[Msg](2 * size)
        reconnects, largest, room = connection.reconnects, 1, connection.bytes_per_reader
        taken = 0

        def take(message: Msg) -> None:
            nonlocal taken
            if follow or taken < room:
                taken += len(message.data)
                buffer.put(message)

        async with connection.listen(inbox, take):
            created = await self._create(inbox, size)
            if self.after is None:
                self.after = created["delivered"]["stream_seq"]
            # The consumer may have delivered some messages before the broker counted the pending ones.
            backlog = created["num_pending"] + created["delivered"]["consumer_seq"]
            for position in range(1, 1 + (size if follow else min(size, backlog))):
                if not (follow or taken < room or buffer.messages):
                    self._page_size = position - 1  # The messages were larger than expected, and the rest were dropped.
                    return
                message = await self._delivery(buffer, position, reconnects, follow)
                self.after, largest = message.metadata.sequence.stream, max(largest, len(message.data))
                yield Stored(self.after, message.subject, message.data)
        self._caught_up = backlog <= size
        self._page_size = min(8 * size, (_PAGE_BYTES if follow else room) // largest or 1, _LARGEST_PAGE)

    async def _delivery(self, buffer: RingBuffer[Msg], position: int, reconnects: int, follow: bool) -> Msg:
        received_at = anyio.current_time()
        while True:
            while buffer.messages:
                message, received_at = buffer.messages.popleft(), anyio.current_time()
                if not status_of(message):
                    if message.metadata.sequence.consumer == position:
                        return message
                    raise Unavailable("a delivery was lost")
                # This is an idle heartbeat. Without `follow`, it means that the pending messages were deleted.
                if not follow or (message.headers or {}).get("Nats-Last-Consumer") != str(position - 1):
                    raise Unavailable("a delivery will not come")
            if self._connection.closed.is_set():
                raise Closed
            if self._connection.reconnects != reconnects or anyio.current_time() - received_at > _SILENCE_S:
                self._page_size = _FIRST_PAGE  # The size of the page may be what broke the connection.
                raise Unavailable("the consumer is gone")
            await buffer.wait(POLL_S)

    async def _create(self, inbox: str, page_size: int) -> dict[str, Any]:
        start = {"deliver_policy": "new"} if self.after is None else start_after(self.after) if self.after else {}
        options = start | {
            "deliver_subject": inbox,
            "ack_wait": 24 * 3600 * _NANOSECONDS,
            "max_ack_pending": page_size,
            "idle_heartbeat": _HEARTBEAT_S * _NANOSECONDS,
            "inactive_threshold": _NANOSECONDS,
        }
        path, body = creation_of(self._stream.name, secrets.token_hex(12), self._subject, options)
        async with _creating.setdefault(self._connection, anyio.Semaphore(_CREATIONS_AT_ONCE)):
            try:
                return await self._connection.api(path, body)
            except Forbidden:
                raise Denied(f"publish to $JS.API.{path}") from None
            except Unavailable:
                raise_if_hopeless(self._connection, f"$JS.API.{path}")
                raise
            except ApiError as error:
                if error.code == _TOO_MANY_CONSUMERS:
                    raise Unavailable("the stream has too many consumers") from None
                raise
