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
_BYTES_BESIDE_THE_DATA = 400


class SubjectReader:
    """The gap rule. Its subclasses fill a gap in different ways, because a client has fewer rights than a worker."""

    def __init__(self, connection: Connection, subject: str, after: int, max_buffered: int) -> None:
        self.buffer: RingBuffer[tuple[bytes, bytes]] = RingBuffer(max_buffered)
        self._connection, self._buffered_bytes = connection, 0
        self._subject, self._cursor = subject, after
        self._gap_end = 0
        """While this sequence is above the cursor, the messages up to it must be read from storage."""

    def hear(self, _subject: bytes, _reply: bytes, data: bytes, headers: bytes | None) -> None:
        if not self.buffer.messages:
            self._buffered_bytes = 0
        elif self._buffered_bytes > self._connection.bytes_per_reader:
            self.buffer.messages.clear()  # The new message reveals the gap.
            self._buffered_bytes = 0
        self._buffered_bytes += len(data) + _BYTES_BESIDE_THE_DATA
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
        super().__init__(stream.connection, subject, after, max_buffered=256)
        self._stream, self._started = stream, False
        self.last: Stored | None = None
        """The subject's last stored message. It is up to date whenever `read` has returned nothing."""

    @property
    def is_behind(self) -> bool:
        """Whether `read` has yet to return messages up to `last`."""
        return self.last is not None and self._cursor < min(self.last.seq, self._gap_end)

    async def read(self) -> list[Stored]:
        """Return the next messages, up to the reader's share of memory, or nothing if the subject stays idle."""
        if self._started and not self.buffer.messages and self._gap_end <= self._cursor:
            await self.buffer.wait(self._IDLE_S)
        batch = await self._take_some()
        if not (batch and self._started):  # No later message reveals that the last one was missed.
            self._started, self.last = True, await self._stream.last(self._subject)
            batch += await self._take_some()
            self._gap_end = max(self._gap_end, self.last.seq if self.last else 0)
            batch = batch or await self._take_some()
        return batch

    async def _take_some(self) -> list[Stored]:
        batch = self._take_live() if self._gap_end <= self._cursor else []
        if self._cursor < self._gap_end:
            room = self._connection.bytes_per_reader
            async with aclosing(self._stream.read(self._subject, self._cursor, max_bytes=room)) as messages:
                while self._cursor < self._gap_end and room > 0:
                    if not (stored := await anext(messages, None)):
                        self._gap_end = 0  # The messages have been deleted.
                        break
                    self._cursor, room = stored.seq, room - len(stored.data)
                    batch.append(stored)
        return batch + self._take_live() if self._gap_end <= self._cursor else batch


class ClientReader(SubjectReader):
    """Reads a request's events or results. It replays at the start, at a gap, after a reconnect and when idle."""

    _FIRST_IDLE_S = 4.0
    _LONGEST_IDLE_S = 60.0

    def __init__(self, connection: Connection, kind: StreamKind, tenant: str, id: str, *, empty: bool = False) -> None:
        """`empty` says that nothing will have been stored before `open` returns, which saves the first replay."""
        super().__init__(connection, connection.subjects.stored(kind, tenant, id), 0, max_buffered=1024)
        self._live_subject = connection.subjects.live(kind, tenant, id)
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
