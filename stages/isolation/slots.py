"""Decides which waiting job gets the next free child."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import cycle

import anyio


@dataclass(eq=False)
class _Waiter:
    size: int
    admitted: anyio.Event = field(default_factory=anyio.Event)


def _smallest(waiters: list[_Waiter]) -> _Waiter:
    return min(waiters, key=lambda waiter: waiter.size)


class FairSlots:
    """A semaphore that serves tenants round-robin, and rotates among a tenant's smallest, newest and oldest job.

    So a small job, or one that arrives behind a long backlog, waits for only a few others, and no job starves.
    """

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._queues: dict[str, tuple[list[_Waiter], cycle[Callable[[list[_Waiter]], _Waiter]]]] = {}

    def waiting(self, tenant: str) -> int:
        return len(self._queues[tenant][0]) if tenant in self._queues else 0

    @asynccontextmanager
    async def slot(self, tenant: str, size: int) -> AsyncIterator[None]:
        waiter = _Waiter(size)
        picks = cycle([_smallest, lambda waiters: waiters[-1], lambda waiters: waiters[0]])
        queue, _ = self._queues.setdefault(tenant, ([], picks))
        queue.append(waiter)
        try:
            self._admit()
            await waiter.admitted.wait()
            yield
        finally:
            if waiter.admitted.is_set():
                self._free += 1
                self._admit()
            else:
                queue.remove(waiter)
                if not queue:
                    del self._queues[tenant]

    def _admit(self) -> None:
        while self._free and self._queues:
            tenant = next(iter(self._queues))
            queue, picks = self._queues.pop(tenant)
            waiter = next(picks)(queue)
            queue.remove(waiter)
            if queue:
                self._queues[tenant] = queue, picks
            self._free -= 1
            waiter.admitted.set()
