"""Reads a whole stream page by page, through one consumer for as long as that can be trusted.

nats-server 2.9.10 never frees a deleted consumer, and goes on telling it of each new message. A consumer for each page
would make that broker larger and slower for as long as it runs.
"""

from contextlib import suppress

import anyio

from .connection import ApiError, Unavailable
from .ephemeral import PullConsumer
from .stream import Stored, Stream

# The broker deletes a consumer that has had no pull for this long. A pull from it would only time out.
_IDLE_S = 600


class Pager:
    def __init__(self, stream: Stream, *, headers_only: bool, may_skip: bool = False) -> None:
        """A purge makes a consumer of 2.9 skip messages. So unless it `may_skip`, each gap is checked in the stream."""
        self._stream, self._headers_only, self._may_skip = stream, headers_only, may_skip
        self._consumer: PullConsumer | None = None
        self._reconnects, self._used_at = 0, 0.0

    async def page(self, after: int, last_seq: int) -> list[Stored]:
        """The next messages after a sequence, which is below the stream's last. Returns fewer if the broker fails."""
        with suppress(Unavailable, ApiError):
            if (consumer := self._consumer) and self._goes_on_from(consumer, after):
                self._used_at = anyio.current_time()
                page = [stored for stored in await consumer.pull(last_seq - after) if stored.seq > after]
                page = page if self._may_skip else await self._up_to_a_skip(page, after)
                if page or not await self._stream.next_of_any_subject(after):
                    return page
            await self.close()
            consumer = PullConsumer(self._stream.connection, self._stream.name, after)
            self._reconnects, self._used_at = self._stream.connection.reconnects, anyio.current_time()
            pending = await consumer.create(None, headers_only=self._headers_only, idle_s=_IDLE_S)
            self._consumer = consumer
            return await consumer.pull(pending) if pending else []
        return []

    async def close(self) -> None:
        if consumer := self._consumer:
            self._consumer = None
            with suppress(Unavailable, ApiError):
                await consumer.delete()

    def _goes_on_from(self, consumer: PullConsumer, after: int) -> bool:
        is_fresh = anyio.current_time() - self._used_at < 0.9 * _IDLE_S
        return is_fresh and consumer.after <= after and self._reconnects == self._stream.connection.reconnects

    async def _up_to_a_skip(self, page: list[Stored], after: int) -> list[Stored]:
        for position, stored in enumerate(page):
            following = await self._stream.next_of_any_subject(after) if stored.seq > after + 1 else None
            if following and following.seq < stored.seq:
                return page[:position]
            after = stored.seq
        return page
