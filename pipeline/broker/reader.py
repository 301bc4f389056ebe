"""Follows one subject of a stream as it grows: live where possible, and from storage where a message was missed.

Invariant: a reader returns every stored message of its subject once and in order. A live subscription can drop
messages, but the stream's republish gives each the sequence of the one before it on its subject. So a live message is
used only if it directly follows the cursor. An older one is a duplicate, and any other reveals a gap.

Reading from storage makes the broker scan past every other subject's messages. So a reader does that for a gap, and not
for a message that is merely late, or everyone who waits for a busy broker would make it busier.
"""

import random
import re
import time
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing

from ...schemas.subjects import StreamKind
from .connection import Connection
from .replay import POLL_S, Closed, Replay
from .stream import Stored, Stream
from .wakeup import RingBuffer

_SEQUENCE = re.compile(rb"\nNats-Sequence: (\d+)")
_LAST_SEQUENCE = re.compile(rb"\nNats-Last-Sequence: (\d+)")


class SubjectReader:
    """The gap rule. Its subclasses fill a gap in different ways, because a client has fewer rights than a worker."""

    def __init__(self, subject: str, after: int, max_buffered: int) -> None:
        self.buffer: RingBuffer[tuple[bytes, bytes]] = RingBuffer(max_buffered)
        self._subject, self._cursor = subject, after
        self._gap_end = 0
        """While this sequence is above the cursor, the messages up to it must be read from storage."""

    def hear(self, _subject: bytes, _reply: bytes, data: bytes, headers: bytes | None) -> None:
        self.buffer.put((data, headers or b""))

    def _take_live(self) -> list[Stored]:
        """Take the buffered messages up to the first gap."""
        batch = []
        while self.buffer.messages:
            data, headers = self.buffer.messages.popleft()
            if not (found := _SEQUENCE.search(headers)) or (seq := int(found[1])) <= self._cursor:
                continue
            if not (found := _LAST_SEQUENCE.search(headers)) or int(found[1]) != self._cursor:
                self._gap_end = seq
                break
            self._cursor = seq
            batch.append(Stored(seq, self._subject, data))
        return batch


class WorkerReader(SubjectReader):
    """Fills gaps through the stream's API. The caller subscribes `hear` to the live subject."""

    _IDLE_S = 1.5

    def __init__(self, stream: Stream, subject: str, after: int = 0) -> None:
        super().__init__(subject, after, max_buffered=256)
        self._stream, self._started = stream, False
        self.last: Stored | None = None
        """The subject's last stored message. It is up to date whenever `read` has returned nothing."""

    async def read(self) -> list[Stored]:
        """Return all that is stored, and on later calls the new messages, or nothing if the subject stays idle."""
        if self._started and not self.buffer.messages:
            await self.buffer.wait(self._IDLE_S)
        batch = await self._take_all()
        if not (batch and self._started):  # No later message reveals that the last one was missed.
            self._started, self.last = True, await self._stream.last(self._subject)
            batch += await self._take_all()
            batch += await self._read_stored(self.last.seq if self.last else 0)
        return batch

    async def _take_all(self) -> list[Stored]:
        batch = []
        while self.buffer.messages:
            batch += self._take_live()
            if self._gap_end:
                batch += await self._read_stored(self._gap_end)
        return batch

    async def _read_stored(self, until: int) -> list[Stored]:
        batch, self._gap_end = [], 0
        if self._cursor < until:
            async with aclosing(self._stream.read(self._subject, self._cursor)) as messages:
                while self._cursor < until and (stored := await anext(messages, None)):
                    self._cursor = stored.seq
                    batch.append(stored)
        return batch


class ClientReader(SubjectReader):
    """Reads a request's events or results. It replays at the start, at a gap, after a reconnect and when idle."""

    _FIRST_IDLE_S = 4.0
    _LONGEST_IDLE_S = 60.0

    def __init__(self, connection: Connection, kind: StreamKind, tenant: str, id: str, *, empty: bool = False) -> None:
        """`empty` says that nothing will have been stored before `open` returns, which saves the first replay."""
        super().__init__(connection.subjects.stored(kind, tenant, id), 0, max_buffered=1024)
        self._connection, self._live_subject = connection, connection.subjects.live(kind, tenant, id)
        self._replay = Replay(connection, kind, self._subject)
        self._subscription = AsyncExitStack()
        self._must_replay, self._reconnects = not empty, connection.reconnects

    async def open(self) -> None:
        if self._connection.closed.is_set():
            raise Closed
        await self._subscription.enter_async_context(self._connection.listen_raw(self._live_subject, self.hear))

    async def close(self) -> None:
        await self._subscription.aclose()

    async def read(self) -> AsyncGenerator[bytes | None]:
        """Yield the messages for ever, and None after each replay to say that the reader has caught up."""
        connection = self._connection
        idle_s, idle_since = self._FIRST_IDLE_S * random.uniform(0.75, 1.25), time.monotonic()
        while True:
            if self._must_replay or self._gap_end > self._cursor:
                self._must_replay, self._gap_end, self._reconnects = False, 0, connection.reconnects
                self._replay.after = self._cursor
                async with aclosing(self._replay.read()) as messages:
                    async for stored in messages:
                        self._cursor = stored.seq
                        yield stored.data
                yield None
                idle_since = time.monotonic()
            elif self.buffer.messages:
                for stored in self._take_live():
                    idle_since = time.monotonic()
                    yield stored.data
            elif connection.reconnects != self._reconnects or connection.closed.is_set():
                self._must_replay = True
            elif time.monotonic() - idle_since > idle_s:
                self._replay.after, idle_s = self._cursor, min(2 * idle_s, self._LONGEST_IDLE_S)
                if await self._replay.is_up_to_date():
                    yield None
                    idle_since = time.monotonic()
                else:
                    self._must_replay = True
            else:
                await self.buffer.wait(POLL_S)
