"""Limits how much costly work one tenant has under way, so that the other tenants wait for none of its backlog."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext

import anyio


class TenantTurns:
    """Each tenant has `per_tenant` turns, which its callers get in order of arrival."""

    def __init__(self, per_tenant: int, *, free_up_to: int = -1) -> None:
        """Work of a size up to `free_up_to` needs no turn."""
        self._per_tenant, self._free_up_to = per_tenant, free_up_to
        self._turns: dict[str, anyio.Semaphore] = {}
        self._callers: Counter[str] = Counter()

    def turn(self, tenant: str, size: int = 0) -> AbstractAsyncContextManager[None]:
        return nullcontext() if size <= self._free_up_to else self._turn(tenant)

    @asynccontextmanager
    async def _turn(self, tenant: str) -> AsyncIterator[None]:
        if tenant not in self._turns:
            self._turns[tenant] = anyio.Semaphore(self._per_tenant, fast_acquire=True)
        self._callers[tenant] += 1
        try:
            async with self._turns[tenant]:
                yield
        finally:
            self._callers[tenant] -= 1
            if not self._callers[tenant]:
                del self._callers[tenant], self._turns[tenant]


class Steps:
    """Runs one step at a time for each tenant, and `at_once` in all. So no tenant can occupy every thread."""

    def __init__(self, at_once: int) -> None:
        self._at_once, self._places = at_once, anyio.Semaphore(at_once, fast_acquire=True)
        self._turns, self._entry = TenantTurns(1), anyio.Lock(fast_acquire=True)
        self._running: list[int] = []
        self._started = 0

    def oldest(self) -> int | None:
        """The number of the step that has run the longest."""
        return next(iter(self._running), None)

    @asynccontextmanager
    async def step(
        self, tenant: str, *, alone: bool = False, guard: AbstractAsyncContextManager[None] | None = None
    ) -> AsyncIterator[None]:
        """The step runs inside `guard`. Entering and leaving it may wait for the broker, so they count as no step."""
        async with self._turns.turn(tenant), AsyncExitStack() as places:
            async with self._entry:  # Two steps that both want every place must not each get one.
                for _ in range(self._at_once if alone else 1):
                    await places.enter_async_context(self._places)
            await places.enter_async_context(guard or nullcontext())
            self._started += 1
            self._running.append(self._started)
            places.callback(self._running.remove, self._started)
            yield
