"""Counts the bytes that each tenant holds in a stream. The broker cannot say, so every message's header is read."""

import math
from collections import Counter

import anyio

from ..broker.background import keep_running
from ..broker.pager import Pager
from ..broker.stream import Stream
from .sweep import size_of

_MIN_REST_S = 1.0
_REST_PER_WORK = 20
# Each count leaves a consumer in nats-server 2.9.10's memory, so one stands this long unless the stream's size changes.
_MAX_AGE_S = 60.0
_CHANGE = 0.01
_WAIT_S = 1.0
# A tenant outside the largest few holds too little to be refused.
_TENANTS_KEPT = 256


class Census:
    """It counts only when asked, which is when the stream is nearly full."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._held: dict[str, float] = {}
        self._total = 0
        self._wanted, self._done = anyio.Event(), anyio.Event()
        self._started_at = self._rests_until = -math.inf

    async def held_by(self, tenant: str, total_now: float) -> float:
        """The estimate, after a short wait for a count that is due."""
        self._start_if_due(total_now)
        if self._wanted.is_set():
            with anyio.move_on_after(self._started_at + _WAIT_S - anyio.current_time()):
                await self._done.wait()
        return self.estimate(tenant, total_now)

    def estimate(self, tenant: str, total_now: float) -> float:
        """What the tenant held at the last count, and all that the stream has grown by since, which may be its own."""
        self._start_if_due(total_now)
        if self._wanted.is_set() and not self._total:
            return 0  # The first count takes long, so the stream is large and will not fill meanwhile.
        return min(self._held.get(tenant, 0) + max(total_now - self._total, 0), total_now)

    async def serve(self) -> None:
        await keep_running(self._count_when_wanted, f"counting the tenants' bytes in {self._stream.name}")

    async def _count_when_wanted(self) -> None:
        while True:
            await self._wanted.wait()
            await self._count()
            now = anyio.current_time()
            self._rests_until = now + max(_MIN_REST_S, _REST_PER_WORK * (now - self._started_at))
            self._done.set()
            self._wanted, self._done = anyio.Event(), anyio.Event()

    def _start_if_due(self, total_now: float) -> None:
        now = anyio.current_time()
        is_stale = now - self._started_at > _MAX_AGE_S or abs(total_now - self._total) > _CHANGE * self._total
        if is_stale and now >= self._rests_until and not self._wanted.is_set():
            self._started_at = now
            self._wanted.set()

    async def _count(self) -> None:
        state, sizes, after = (await self._stream.info())["state"], Counter[str](), 0
        position = self._stream.subject("*").count(".")
        pager = Pager(self._stream, headers_only=True, may_skip=True)
        try:
            while after < state["last_seq"]:
                page = await pager.page(after, state["last_seq"])
                if not (page or await self._stream.next_of_any_subject(after)):
                    break
                for message in page:
                    sizes[message.subject.split(".")[position]] += size_of(message)
                    after = message.seq
                await anyio.sleep(0 if page else 0.5)
        finally:
            await pager.close()
        scale = state["bytes"] / (sizes.total() or 1)
        self._held = {tenant: size * scale for tenant, size in sizes.most_common(_TENANTS_KEPT)}
        self._total = state["bytes"]
