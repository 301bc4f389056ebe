"""Follows one subject of a stream as it grows."""

from contextlib import aclosing

from .stream import Stored, Stream, place_of
from .wakeup import RingBuffer


class Follower:
    """One subject's messages in order and without a hole: heard live where possible, read back where not.

    Reading back makes the broker search past every other subject's messages. So only a hole is read, never what is
    merely late, or a busy broker would be made busier by all who wait for it.
    """

    _QUIET_S = 1.5
    _MAX_HEARD = 256

    def __init__(self, stream: Stream, subject: str, after: int = 0) -> None:
        self._stream, self._subject = stream, subject
        self._cursor = after
        self._begun = False
        self._mailbox = RingBuffer(self._MAX_HEARD)
        self.hear = self._mailbox.put
        """The listener for the subject's republish."""
        self.last: Stored | None = None
        """The subject's last message, when `more` has given none."""

    async def more(self) -> list[Stored]:
        """At first all that is stored, then the next messages; none after a quiet spell, to let the caller look."""
        heard, batch = self._mailbox.messages, list[Stored]()
        if self._begun and not heard:
            await self._mailbox.wait(self._QUIET_S)
        await self._take_heard(batch)
        if not (batch and self._begun):  # The last message may have been missed.
            self._begun, self.last = True, await self._stream.last(self._subject)
            await self._take_heard(batch)
            await self._read_back(self.last.seq if self.last else 0, batch)
        return batch

    async def _take_heard(self, batch: list[Stored]) -> None:
        heard = self._mailbox.messages
        for message in [heard.popleft() for _ in range(len(heard))]:
            seq, previous = place_of(message)
            if seq > self._cursor and previous == self._cursor:
                self._cursor = seq
                batch.append(Stored(seq, self._subject, message.data))
            else:
                await self._read_back(seq, batch)

    async def _read_back(self, until: int, batch: list[Stored]) -> None:
        if self._cursor < until:
            async with aclosing(self._stream.read(self._subject, self._cursor)) as record:
                async for stored in record:
                    self._cursor = stored.seq
                    batch.append(stored)
                    if stored.seq >= until:
                        return
