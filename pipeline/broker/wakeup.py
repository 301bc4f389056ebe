"""A wait with a timeout that is cheap enough to use once for every message."""

import asyncio
import math
from collections import deque
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

# Timeouts are rounded up to a multiple of this, so that thousands of waits share a few of the event loop's timers.
_TICK_S = 0.05
# A wait that is meant to end on a tick is computed a moment late, and must not slip to the next.
_TOLERANCE_S = 0.001


class _Tick:
    def __init__(self, loop: asyncio.AbstractEventLoop, number: int) -> None:
        self._loop, self._number = loop, number
        self.wakeups: list[Wakeup] = []
        loop.call_at(number * _TICK_S, self._fire)

    def _fire(self) -> None:
        del _ticks[id(self._loop), self._number]
        for wakeup in self.wakeups:
            wakeup._on_tick(self._loop, self._number)


# Only its loop's timer keeps a tick alive, so a loop that closes takes its ticks with it.
_ticks: WeakValueDictionary[tuple[int, int], _Tick] = WeakValueDictionary()


class Wakeup:
    """Wakes one waiter at a time. A notification is lost if nobody is waiting.

    A cancel scope with a deadline costs as much as handling the message. So the timeout is not cancelled when a wait
    ends, and the next wait reuses it unless it would come too late.
    """

    def __init__(self) -> None:
        self._waiter: asyncio.Future[None] | None = None
        self._deadline = 0
        self._armed_for: int | None = None

    def notify(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def wait(self, seconds: float) -> asyncio.Future[None]:
        """The future completes at the next `notify`, or at the first tick after `seconds`."""
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        self._deadline = math.ceil((loop.time() + seconds - _TOLERANCE_S) / _TICK_S)
        if self._armed_for is None or self._armed_for > self._deadline:
            self._arm(loop)
        return self._waiter

    def _arm(self, loop: asyncio.AbstractEventLoop) -> None:
        key, self._armed_for = (id(loop), self._deadline), self._deadline
        if (tick := _ticks.get(key)) is None:
            tick = _ticks[key] = _Tick(loop, self._deadline)
        tick.wakeups.append(self)

    def _on_tick(self, loop: asyncio.AbstractEventLoop, tick: int) -> None:
        if tick != self._armed_for:
            return
        self._armed_for = None
        if tick >= self._deadline:
            self.notify()
        elif self._waiter and not self._waiter.done():
            self._arm(loop)


class RingBuffer(Wakeup, Generic[T]):
    """Buffers a subscription's messages, and drops the oldest when it is full."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.messages: deque[T] = deque(maxlen=limit)

    def put(self, message: T) -> None:
        self.messages.append(message)
        self.notify()
