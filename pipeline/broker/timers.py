"""Deadlines. They are stored in the broker, so that a request times out even while no worker holds it.

A timer's subject is the time at which to check it next. That time is rounded more coarsely for a distant deadline,
so there are never more than a few hundred subjects however many requests wait.

Invariant: a timer is deleted only after it has fired, its successor is stored, or its request is no longer live.
"""

import logging
import math
import time
from collections.abc import Awaitable, Callable

import anyio
from pydantic import ValidationError

from ...schemas.subjects import last_token_of
from ...schemas.work import RequestHeader, Timer
from .set_aside import set_aside
from .stream import Stored, Stream

log = logging.getLogger(__name__)

_TICK_S = 0.5
_SUBJECTS_PER_PASS = 8
_TIMERS_PER_SUBJECT = 32


def next_check_ms(deadline: float, now: float) -> int:
    """When to check a timer: just after a near deadline, or at least three quarters of the way to a distant one."""
    if deadline - now < 4:
        return math.ceil(max(deadline, now) * 4) * 250
    step = 2 ** int(math.log2((deadline - now) / 4))
    return int(deadline // step * step) * 1000


def _time_of(subject: str) -> int:
    """A subject that names no time is due at once."""
    token = last_token_of(subject)
    return int(token) if token.isdecimal() and len(token) < 20 else 0


class Timers:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    async def set(self, header: RequestHeader, *, replacing: int | None = None) -> int:
        subject = self._stream.subject(next_check_ms(header.deadline, time.time()))
        # Two reapers may move the same timer at once. The message id makes the broker keep only one copy.
        headers = {"Nats-Msg-Id": f"{header.run}.{replacing}"} if replacing else None
        return await self._stream.add(subject, Timer(ticket=header).encode(), headers)

    async def sweep_forever(
        self, is_live: Callable[[RequestHeader], Awaitable[bool]], expire: Callable[[RequestHeader], Awaitable[None]]
    ) -> None:
        progressed = False

        async def check(stored: Stored) -> None:
            nonlocal progressed
            try:
                header = Timer.model_validate_json(stored.data).ticket
                if header.deadline <= time.time():
                    await expire(header)
                elif await is_live(header):
                    await self.set(header, replacing=stored.seq)
                await self._stream.delete(stored.seq)
                progressed = True
            except ValidationError:
                await set_aside(self._stream, stored.seq, stored.subject, stored.data)
                await self._stream.delete(stored.seq)
            except Exception:
                log.exception("timer %d failed, and will be tried again", stored.seq)

        while True:
            progressed = False
            times = {subject: _time_of(subject) for subject in await self._stream.counts(self._stream.subject("*"))}
            # Newest first, so that a backlog of old timeouts does not delay a new one.
            due = sorted(((at, each) for each, at in times.items() if at <= time.time() * 1000), reverse=True)
            async with anyio.create_task_group() as tasks:
                for _, subject in due[:_SUBJECTS_PER_PASS]:
                    after = 0
                    for _ in range(_TIMERS_PER_SUBJECT):
                        if not (stored := await self._stream.next(subject, after)):
                            break
                        after = stored.seq
                        tasks.start_soon(check, stored)
            if not progressed:
                await anyio.sleep(_TICK_S)
