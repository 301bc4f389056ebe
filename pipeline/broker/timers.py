"""Deadlines, kept in the broker so that they fire for a request that nobody holds.

A timer is filed under the time at which to look at it again. The further off its deadline, the coarser that time,
so there are never more than a few hundred subjects however many requests wait.
"""

import logging
import math
import time
from collections.abc import Awaitable, Callable

import anyio

from ...schemas.work import RequestHeader, Timer
from .stream import Stored, Stream

log = logging.getLogger(__name__)

_TICK_S = 0.5
_SUBJECTS_A_PASS = 8
_TIMERS_A_SUBJECT = 32


def next_look_ms(deadline: float, now: float) -> int:
    """Just past a near deadline; for a far one, at least three quarters of the way there."""
    if deadline - now < 4:
        return math.ceil(max(deadline, now) * 4) * 250
    step = 2 ** int(math.log2((deadline - now) / 4))
    return int(deadline // step * step) * 1000


class Timers:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._subjects = stream.connection.subjects

    async def set(self, ticket: RequestHeader, *, replacing: int | None = None) -> int:
        subject = self._subjects.of("due", next_look_ms(ticket.deadline, time.time()))
        # Two sweepers may move the same timer, and it must not multiply.
        headers = {"Nats-Msg-Id": f"{ticket.run}.{replacing}"} if replacing else None
        return await self._stream.add(subject, Timer(ticket=ticket).encode(), headers)

    async def sweep_for_ever(
        self, is_open: Callable[[RequestHeader], Awaitable[bool]], expire: Callable[[RequestHeader], Awaitable[None]]
    ) -> None:
        progressed = False

        async def look_at(stored: Stored) -> None:
            nonlocal progressed
            try:
                ticket = Timer.model_validate_json(stored.data).ticket
                if ticket.deadline <= time.time():
                    await expire(ticket)
                elif await is_open(ticket):
                    await self.set(ticket, replacing=stored.seq)
                await self._stream.delete(stored.seq)
                progressed = True
            except Exception:
                log.exception("timer %d failed, and will be tried again", stored.seq)

        while True:
            progressed = False
            times = [
                int(subject.rpartition(".")[2]) for subject in await self._stream.counts(self._subjects.of("due.*"))
            ]
            # Newest first, so that a mass of old timeouts does not make a fresh one late.
            due = sorted((at for at in times if at <= time.time() * 1000), reverse=True)
            async with anyio.create_task_group() as tasks:
                for at in due[:_SUBJECTS_A_PASS]:
                    after = 0
                    for _ in range(_TIMERS_A_SUBJECT):
                        if not (stored := await self._stream.next(self._subjects.of("due", at), after)):
                            break
                        after = stored.seq
                        tasks.start_soon(look_at, stored)
            if not progressed:
                await anyio.sleep(_TICK_S)
