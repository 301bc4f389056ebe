"""A wait with a timeout that is cheap enough to use once for every message."""

import asyncio
from collections import deque

from .connection import Msg


class Wakeup:
    """Wakes one waiter at a time. A notification is lost if nobody is waiting.

    A cancel scope with a deadline costs as much as handling the message. So the timer is not cancelled when a wait
    ends, and the next wait reuses it unless it would fire too late.
    """

    def __init__(self) -> None:
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = 0.0

    def notify(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def wait(self, seconds: float) -> asyncio.Future[None]:
        """The future completes at the next `notify`, or after `seconds`."""
        loop = asyncio.get_running_loop()
        self._waiter, self._deadline = loop.create_future(), loop.time() + seconds
        if self._timer and self._timer.when() > self._deadline:
            self._timer.cancel()
            self._timer = None
        self._timer = self._timer or loop.call_at(self._deadline, self._on_timer)
        return self._waiter

    def _on_timer(self) -> None:
        assert self._timer
        assert self._waiter
        armed_for, self._timer = self._timer.when(), None
        if armed_for >= self._deadline:
            self.notify()
        elif not self._waiter.done():
            self._timer = self._waiter.get_loop().call_at(self._deadline, self._on_timer)


class RingBuffer(Wakeup):
    """Buffers a subscription's messages, and drops the oldest when it is full."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.messages: deque[Msg] = deque(maxlen=limit)

    def put(self, message: Msg) -> None:
        self.messages.append(message)
        self.notify()
